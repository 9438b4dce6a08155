"""Launching, and what happens when something dies."""

import concurrent.futures
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

from tests.support.backends import Host
from tests.support.processes import is_gone, python, started, wait_until
from torchbay import Engine, MisconfigurationException, WorkerError

LIMIT_SECONDS = 5


class Leaving(Host):
    def __init__(self, folder):
        self.folder = folder

    def teardown(self):
        time.sleep(0.3)  # Waiting for a dead peer must not have used up its time.
        with (self.folder / f"teardown-{os.environ['RANK']}").open("a") as file:
            file.write("x")


def fail_on_rank_1(worker, folder, how):
    worker.barrier()
    if worker.rank == 1:
        (folder / "when").write_text(repr(time.time()))
        how()
    worker.barrier()


def raise_an_error():
    raise ValueError("the real cause")


@pytest.mark.parametrize(
    ("how", "said", "teardowns"),
    [
        (raise_an_error, ["ValueError: the real cause", "in raise_an_error"], ["x", "x"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL"], ["x"]),
    ],
)
def test_the_first_failure_is_the_one_reported(tmp_path, how, said, teardowns):
    before = set(psutil.Process().children())
    with pytest.raises(WorkerError, match="rank 1") as caught:
        Engine(accelerator=Leaving(tmp_path), devices=2).spawn(fail_on_rank_1, tmp_path, how)
    assert time.time() - float((tmp_path / "when").read_text()) < LIMIT_SECONDS
    assert caught.value.rank == 1
    assert all(part in str(caught.value) for part in said)
    assert "onnection" not in str(caught.value)
    assert [each.read_text() for each in tmp_path.glob("teardown-*")] == teardowns
    assert set(psutil.Process().children()) <= before


def test_a_collective_times_out():
    def job(worker):
        return time.sleep(600) if worker.rank else worker.barrier()

    with pytest.raises(WorkerError, match=r"(?i)rank 0 .*timed out"):
        Engine(accelerator="cpu", devices=2, timeout=2).spawn(job)


def test_what_cannot_be_sent_is_refused_before_launch():
    with pytest.raises(MisconfigurationException, match=r"cannot be sent.*lock"):
        Engine(accelerator="cpu", devices=2).spawn(print, threading.Lock())


def test_two_jobs_run_at_once():
    def job(name):
        return Engine(accelerator="cpu", devices=2).spawn(lambda worker: worker.all_gather(name))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(job, "ab")) == [[["a", "a"]] * 2, [["b", "b"]] * 2]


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


@pytest.mark.parametrize("where", ["script without a guard", "cell without a file"])
def test_things_defined_in_main_reach_the_workers(tmp_path, where):
    (tmp_path / "script.py").write_text(CELL)
    result = python(tmp_path / "script.py") if "script" in where else python("-", stdin=CELL)
    assert result.stdout == "top level\n[30.0, 31.0]\n"


HANGING = """
import pathlib, signal, subprocess, sys, time, torchbay
signal.signal(signal.SIGINT, signal.default_int_handler)

def hang(worker):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path(sys.argv[1], str(worker.rank)).touch()
    time.sleep(600) if worker.rank else worker.barrier()

torchbay.Engine(accelerator="cpu", devices=2).spawn(hang)
"""


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_nothing_outlives_the_parent(tmp_path, number, status):
    with started("-c", HANGING, tmp_path, stderr=subprocess.DEVNULL) as parent:
        assert wait_until(lambda: len(list(tmp_path.iterdir())) == 2, 120)
        family = [psutil.Process(parent.pid), *psutil.Process(parent.pid).children(recursive=True)]
        assert len(family) == 5
        parent.send_signal(number)
        assert wait_until(lambda: all(map(is_gone, family)), LIMIT_SECONDS)
        assert parent.wait() == status
