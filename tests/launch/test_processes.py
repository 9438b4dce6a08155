"""Launching, and what happens when something dies."""

import concurrent.futures
import logging
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.backends import Host
from tests.support.processes import is_gone, python, started, wait_until
from torchbay import Engine, MisconfigurationException, WorkerError
from torchbay.launch.processes import ProcessInUseError

LIMIT_SECONDS = 5


class Leaving(Host):
    def __init__(self, folder):
        self.folder = folder

    def teardown(self):
        time.sleep(0.3)  # Waiting for a dead peer must not have used up its time.
        with (self.folder / f"teardown-{os.environ['RANK']}").open("a") as file:
            file.write("x")


def fail(worker, folder, rank, how, meanwhile):
    worker.barrier()
    if worker.rank == rank:
        (folder / "when").write_text(repr(time.time()))
        how()
    meanwhile(worker)


def raise_an_error():
    raise ValueError("the real cause")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def process_state():
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGURG)))
    children = set(psutil.Process().children())
    torch_state = torch.get_num_threads(), torch.distributed.is_initialized()
    return dict(os.environ), handlers, children, torch_state, sys.excepthook


@pytest.mark.parametrize(
    ("rank", "how", "meanwhile", "teardowns"),
    [
        (0, raise_an_error, lambda worker: worker.barrier(), 2),
        (1, raise_an_error, lambda worker: time.sleep(600), 2),
        (1, die, lambda worker: torch.distributed.new_group(), 1),
    ],
    ids=["a peer in a collective", "rank 0 in Python", "rank 0 in the store"],
)
def test_the_first_failure_is_the_one_reported(tmp_path, rank, how, meanwhile, teardowns):
    before = process_state()
    with pytest.raises(WorkerError, match=f"rank {rank}") as caught:
        Engine(accelerator=Leaving(tmp_path), devices=2).spawn(fail, tmp_path, rank, how, meanwhile)
    assert time.time() - float((tmp_path / "when").read_text()) < LIMIT_SECONDS
    said, cause = str(caught.value), caught.value.__cause__
    assert caught.value.rank == rank
    if how is die:
        assert "SIGKILL" in said
    else:
        assert (repr(cause), "in raise_an_error" in said) == ("ValueError('the real cause')", True)
    assert "onnection" not in said
    assert [each.read_text() for each in tmp_path.glob("teardown-*")] == ["x"] * teardowns
    assert process_state() == before


def test_a_collective_that_times_out_names_the_rank_that_never_came():
    def job(worker):
        return time.sleep(600) if worker.rank else worker.barrier()

    with pytest.raises(WorkerError, match=r"rank 0 timed out .*rank 1 never reached. Every rank"):
        Engine(accelerator="cpu", devices=2, timeout=2).spawn(job)


def test_what_cannot_be_sent_is_refused_before_launch():
    with pytest.raises(MisconfigurationException, match=r"cannot be sent.*lock"):
        Engine(accelerator="cpu", devices=2).spawn(print, threading.Lock())


def test_a_system_that_cannot_start_workers_is_told_of_torchrun(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "other")
        with pytest.raises(ProcessInUseError, match=r"Linux or macOS.*torchrun"):
            Engine(accelerator="cpu", devices=2).spawn(print)


def own_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Noisy:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        logging.getLogger("lab").info("from a loader worker")
        return index


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports shared memory")
@pytest.mark.filterwarnings("ignore:.*fork")  # Python 3.12 warns of a fork beside threads.
def test_the_caller_is_rank_0_of_one_run_and_hears_the_others(caplog):
    def job(worker, data, places):
        places.append(worker.rank)
        if worker.is_main:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                second = pool.submit(Engine(accelerator="cpu", devices=2).spawn, print)
            return os.getpid(), str(second.exception())
        try:
            raise KeyError("lost")
        except KeyError:
            logging.getLogger("lab").exception("caught")
        list(DataLoader(Noisy(), num_workers=1, multiprocessing_context="fork"))
        total, before = data.sum().item(), own_memory()
        data.add_(1)
        return total, own_memory() - before

    data, places = torch.ones(2**23), []
    with caplog.at_level(logging.INFO, "lab"):
        (pid, refusal), (total, growth) = Engine(accelerator="cpu", devices=2).spawn(
            job, data, places
        )
    assert (pid, places) == (os.getpid(), [0])
    assert "a process can have only one" in refusal
    assert caplog.text.count("from a loader worker") == caplog.text.count("KeyError: 'lost'") == 1
    # The data became the other rank's own only when it wrote.
    assert total == len(data) == data.sum()
    assert growth > 0.9 * data.nbytes


CELL = """
import torch, torchbay
print("top level")

@torchbay.registry.register("cell", scale=3)
class Chip:
    def __init__(self, scale): self.scale = scale
    def parse_devices(self, devices): return devices
    def get_parallel_devices(self, devices): return [torch.device("cpu")] * devices
    def auto_device_count(self): return 2
    def is_available(self): return True
    def setup(self, trainer): Net.scale = self.scale * 10 + trainer.rank

class Net(torch.nn.Module):
    def forward(self, x): return x + self.scale

def step(model, batch): return model(batch)

print(torchbay.Trainer(accelerator="cell").predict(Net(), [torch.zeros(1)] * 2, step=step).tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["module that launches as it is imported", "cell without a file"])
def test_things_defined_beside_the_launch_reach_the_workers(tmp_path, where):
    (tmp_path / "eager.py").write_text(CELL)
    is_module = "module" in where
    result = python("-c", "import eager", cwd=tmp_path) if is_module else python("-", stdin=CELL)
    assert result.stdout == "top level\n[30.0, 31.0]\n"


HANGING = """
import pathlib, signal, subprocess, sys, time, torchbay
signal.signal(signal.SIGINT, signal.default_int_handler)

def hang(worker):
    if worker.rank:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path(sys.argv[1], str(worker.rank)).touch()
    time.sleep(600) if worker.rank else worker.barrier()

torchbay.Engine(accelerator="cpu", devices=2).spawn(hang)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_nothing_outlives_the_parent(tmp_path, number, status):
    with started("-c", HANGING, tmp_path, stderr=subprocess.DEVNULL) as parent:
        assert wait_until(lambda: len(list(tmp_path.iterdir())) == 2, 120)
        family = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children(recursive=True)]
        assert len(family) == 3
        parent.send_signal(number)
        assert wait_until(lambda: all(map(is_gone, family)), LIMIT_SECONDS)
        assert parent.wait() == status
