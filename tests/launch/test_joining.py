"""Real jobs of several processes, and what happens when one of them fails."""

import contextlib
import ipaddress
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from torch import nn

from tests.launch.test_clusters import SRUN
from tests.support.backends import Host
from tests.support.processes import (
    agents,
    command,
    environment,
    free_port,
    results,
    started,
)
from tests.support.training import adam, assert_same, fit, loader, net, plain_loop
from torchbay import Engine
from torchbay.launch import joining

pytestmark = pytest.mark.slow


def place(worker):
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets), sockets
    return worker.all_gather((worker.rank, worker.local_rank, os.environ["LOCAL_RANK"]))


def task(folder):
    os.environ.pop("GLOO_SOCKET_IFNAME")
    (places,) = Engine(accelerator="cpu").spawn(place)
    return places, fit(net(), loader(21, 4), checkpoint_dir=folder / "saved")[0]


@contextlib.contextmanager
def tasks(target, folder, variables):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started(
                    *command(f"{__name__}:{target}", folder)[1:],
                    env={name: str(value) for name, value in variables(rank).items()},
                    stderr=stack.enter_context((folder / f"rank-{rank}.log").open("w")),
                )
            )
            for rank in range(2)
        ]


def run_tasks(folder, variables):
    with tasks("task", folder, variables) as running:
        for rank, each in enumerate(running):
            assert each.wait(400) == 0, (folder / f"rank-{rank}.log").read_text()


def srun(folder):
    step = {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_TASKS_PER_NODE": 2,
    }
    run_tasks(folder, lambda rank: SRUN | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})


def rank_variables():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return lambda rank: job | {"RANK": rank}


def mpirun(folder):
    # mpirun listens on every interface, so it gets a network that has only loopback.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if missing := [each for each in ("mpirun", "unshare", "ip") if not shutil.which(each)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs permission to make a network namespace")
    options = "-np 2 --oversubscribe --bind-to none --allow-run-as-root --mca plm isolated"
    options += " --mca oob_tcp_if_include lo"
    line = [*alone, "mpirun", *options.split(), *command(f"{__name__}:task", folder)]
    env = environment(OMP_NUM_THREADS="1")
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "launch",
    [srun, mpirun, pytest.param(lambda folder: run_tasks(folder, rank_variables()), id="RANK")],
)
def test_the_tasks_form_one_job(tmp_path, launch):
    launch(tmp_path)
    for places, weights in results(tmp_path, 2):
        assert places == [(0, 0, "0"), (1, 1, "1")]
        assert_same(weights, plain_loop(net(), loader(21, 8)), 1e-5)


class Outage:
    """Rank 1 dies once. Rank 0 waits, as under NCCL, so only one agent counts a restart."""

    def __init__(self, folder):
        self.mark = folder / "failed"

    def on_step_end(self, event):
        if event.step == 5 and not any(event.worker.all_gather(self.mark.exists())):
            self.mark.touch()
            os._exit(1) if event.worker.rank else time.sleep(600)


def interrupted(folder):
    def train(**options):
        batches = loader(32, 4, shuffle=True)
        return fit(net(nn.Dropout(0.5)), batches, optimizer=adam, max_epochs=2, **options)[0]

    saving = {"checkpoint_dir": folder / "saved", "checkpoint_every": 3, "resume": True}
    resumed = train(callbacks=[Outage(folder)], **saving)
    return os.environ["TORCHELASTIC_RESTART_COUNT"], resumed, train()


def test_a_job_that_loses_a_rank_restarts_and_ends_as_an_unbroken_one(tmp_path):
    with agents(f"{__name__}:interrupted", tmp_path, nodes=2, per_node=1, restarts=1) as running:
        for node, agent in enumerate(running):
            assert agent.wait(300) == 0, (tmp_path / f"node-{node}.log").read_text()
    counts, resumed, unbroken = zip(*results(tmp_path, 2), strict=True)
    assert sorted(counts) == ["0", "1"]
    assert_same(resumed[0], unbroken[0])


class Stuck(Host):
    def teardown(self):
        time.sleep(600)


def failing(folder):
    joining._CLEAN_UP_SECONDS = 1
    Engine(accelerator=Stuck()).spawn(lambda worker: 1 / 0 if worker.rank else time.sleep(600))


def exiting(folder):
    joining._CLEAN_UP_SECONDS = 1
    Engine(accelerator=Stuck()).spawn(lambda w: sys.exit(3) if w.rank else time.sleep(600))


def test_a_rank_that_exits_ends_even_if_its_clean_up_blocks(tmp_path):
    with tasks("exiting", tmp_path, rank_variables()) as (_, second):
        assert second.wait(200) == 1


def test_an_error_is_shown_and_ends_the_rank_even_if_its_clean_up_blocks(tmp_path):
    with tasks("failing", tmp_path, rank_variables()) as (_, second):
        assert second.wait(200) == 1
    log = (tmp_path / "rank-1.log").read_text()
    assert "Rank 1 failed" in log
    assert "ZeroDivisionError" in log
