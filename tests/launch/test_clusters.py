"""Reading the variables of a job that another launcher has started."""

import os

import pytest
import torch

from tests.support.backends import Host
from torchbay import Engine, MisconfigurationException, Trainer
from torchbay.launch.clusters import LOCAL_WORKER, detect_cluster

# What a batch script has, after `sbatch --nodes=4 --ntasks=7`.
SBATCH = {
    "ENVIRONMENT": "BATCH",
    "SLURM_JOB_ID": 4711,
    "SLURM_JOB_NODELIST": "gpu[07-09],big1",
    "SLURM_NTASKS": 7,
    "SLURM_TASKS_PER_NODE": "2(x3),1",
    "SLURM_PROCID": 0,
    "SLURM_LOCALID": 0,
    "SLURM_NODEID": 0,
}
SRUN = SBATCH | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NODELIST": "gpu[07-09],big1",
    "SLURM_STEP_NUM_TASKS": 7,
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
}
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
TORCHRUN = MASTER | {"RANK": 3, "LOCAL_RANK": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
MPIRUN = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": 2, "SIZE": 4, "LOCAL_RANK": 0, "LOCAL_SIZE": 2}.items()
}


@pytest.fixture
def having(monkeypatch):
    def have(variables):
        monkeypatch.setattr(os, "environ", {name: str(each) for name, each in variables.items()})

    return have


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, (0, 7, 0, 2)),
        (SRUN | {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_NODEID": 2}, (5, 7, 1, 2)),
        (SRUN | {"SLURM_PROCID": 6, "SLURM_NODEID": 3}, (6, 7, 0, 1)),
        (SRUN | {"WORLD_SIZE": 7}, (0, 7, 0, 2)),
        (SRUN | TORCHRUN, (3, 4, 1, 2)),
        (SRUN | MPIRUN, (2, 4, 0, 2)),
        ({"RANK": " 1", "WORLD_SIZE": 2, "LOCAL_RANK": ""}, (1, 2, None, None)),
        (MASTER | {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 0}, (1, 2, 0, None)),
    ],
)
def test_the_innermost_launcher_gives_the_place(having, variables, place):
    having(variables)
    job = detect_cluster()
    assert (job.rank, job.size, job.local_rank, job.local_size) == place


@pytest.mark.parametrize(
    "variables",
    [
        {},
        SBATCH,
        SBATCH | MASTER,
        SRUN | {"SLURM_STEP_NUM_TASKS": 1},
        SRUN | {"RANK": 0, "WORLD_SIZE": 1},
        SBATCH | TORCHRUN | {LOCAL_WORKER: 1},
    ],
)
def test_a_single_task_is_a_local_job(having, variables):
    having(variables)
    assert detect_cluster() is None
    assert Trainer(accelerator="cpu", devices=3).world_size == 3


def test_srun_needs_no_address(having):
    def address(variables):
        having(variables)
        return detect_cluster().address()

    host, port = address(SRUN)
    assert (host, port) == address(SRUN | {"SLURM_PROCID": 6}) == ("gpu07", port)
    assert address(SRUN | {"SLURM_STEP_ID": 1})[1] != port
    assert address(SRUN | {"SLURM_STEP_NODELIST": "r[1,3]n[04-05]"})[0] == "r1n04"
    assert address(SRUN | MASTER) == ("127.0.0.1", 1)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (MPIRUN, "mpirun started 4 processes.*set MASTER_ADDR .* and MASTER_PORT"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}, "set MASTER_PORT"),
        (TORCHRUN | {"MASTER_PORT": 70000}, "MASTER_PORT to a free port below"),
        ({"WORLD_SIZE": 2}, "WORLD_SIZE=2 .*Set RANK"),
        ({"PMI_SIZE": 2, "PMI_RANK": 1}, "PMI_SIZE=2 .*Set RANK"),
        ({"MV2_COMM_WORLD_SIZE": 2}, "MV2_COMM_WORLD_SIZE=2 .*Set RANK"),
        ({"JSM_NAMESPACE_SIZE": 2}, "JSM_NAMESPACE_SIZE=2 .*Set RANK"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK='2', WORLD_SIZE='2'"),
        (SRUN | {"SLURM_PROCID": "-1"}, "SLURM_PROCID='-1'"),
    ],
)
def test_a_job_that_cannot_be_joined_is_an_error(having, variables, said):
    having(variables)
    with pytest.raises(MisconfigurationException, match=said):
        Engine(accelerator="cpu").spawn(pytest.fail)


@pytest.mark.parametrize("devices", ["auto", 1, 2, [0]])
def test_each_process_may_see_only_its_own_device(having, monkeypatch, devices):
    having(TORCHRUN)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    trainer = Trainer(accelerator="cuda", devices=devices)
    assert (trainer.device, trainer.world_size) == (torch.device("cuda", 0), 4)


def test_idle_devices_are_named_unless_they_were_asked_for(having, monkeypatch):
    having(SRUN)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.warns(UserWarning, match="8 devices.*6 stay idle.*--ntasks-per-node"):
        Engine(accelerator="cuda")
    assert Engine(accelerator="cuda", devices=2).num_devices == 2


def test_too_few_devices_for_the_processes_are_refused(having, monkeypatch):
    having(TORCHRUN | {"LOCAL_WORLD_SIZE": 4})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(MisconfigurationException, match="4 devices were asked for, but 2"):
        Engine(accelerator="cuda")
    having(SRUN)
    with pytest.raises(MisconfigurationException, match=r"srun started 2 .*--ntasks-per-node"):
        Engine(accelerator=Host(), devices=3)
