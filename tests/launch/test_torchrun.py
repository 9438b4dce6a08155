import pytest
import torch

from tests.support.processes import torchrun
from tests.support.training import assert_same, fit, loader, net, plain_loop
from torchbay import Engine, MisconfigurationException


def place(worker):
    return worker.local_rank, worker.all_gather(worker.rank)


def node(folder):
    seen = {"spawn": Engine(accelerator="cpu").spawn(place), "fit": fit(net(), loader(21, 4))[0]}
    torch.distributed.init_process_group("gloo")
    seen["own group"] = Engine(accelerator="cpu").spawn(place), torch.distributed.is_initialized()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return seen


def test_two_nodes_join_one_job(tmp_path):
    for seen in torchrun(f"{__name__}:node", tmp_path, nodes=2, per_node=1):
        assert seen["spawn"] == [(0, [0, 1])]
        assert seen["own group"] == ([(0, [0, 1])], True)
        assert_same(seen["fit"], plain_loop(net(), loader(21, 8)), 1e-5)


@pytest.fixture
def job(monkeypatch):
    variables = {"RANK": 3, "LOCAL_RANK": 1, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    for name, value in (variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}).items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("devices", [1, 4, [0]])
def test_devices_that_contradict_torchrun_are_refused(job, devices):
    assert Engine(accelerator="cpu").num_devices == 2
    with pytest.raises(MisconfigurationException, match="torchrun started 2"):
        Engine(accelerator="cpu", devices=devices)


def test_nonsense_in_the_environment_is_shown(job, monkeypatch):
    monkeypatch.setenv("RANK", "nine")
    with pytest.raises(MisconfigurationException, match="RANK='nine'"):
        Engine(accelerator="cpu")
