"""Setting up a backend for a whole process, with no framework."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
from torch import nn

from tests.integrations.chips import refusal
from tests.support.backends import Host, Recording
from torchbay import Spec
from torchbay.integrations import session
from torchbay.integrations.parameters import keep_parameters_on


@pytest.fixture(autouse=True)
def _no_session():
    with mock.patch.object(session, "_current", None):
        yield
        if left := session.current_session():
            left.close()


def start(accelerator, devices="auto", precision="32-true", timeout=60):
    return session.Request.of(accelerator, devices, precision, None, timeout).start()


def step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


def test_a_backend_is_set_up_once_and_torn_down_when_another_takes_its_place():
    first, second = Recording(), Recording()
    assert start(first) is start(first)
    step()
    start(second)
    step()
    assert first.names == ["setup_environment", "mark_step", "mark_step", "teardown"]
    assert second.names == ["setup_environment", "mark_step", "mark_step"]
    assert start("cpu") is start("CPU")


def test_specs_with_other_init_params_are_other_backends():
    class Sized(Host):
        def __init__(self, size):
            self.size = size

    first = start(Spec.of(Sized, size=1))
    assert start(Spec.of(Sized, size=1)) is first
    assert start(Spec.of(Sized, size=2)).bridge.backend.accelerator.size == 2


def test_a_failed_set_up_is_torn_down_and_leaves_no_session():
    class Broken(Recording):
        def setup_environment(self, root_device):
            raise OSError("no driver")

    broken = Broken()
    with pytest.raises(OSError, match="no driver"):
        start(broken)
    step()
    assert (broken.names, session.current_session()) == (["teardown"], None)


def test_a_device_that_torch_does_not_seed_gets_torchs_seed():
    class Seeded(Host):
        def manual_seed(self, seed, device):
            self.seed = seed

    assert start(Seeded()).bridge.backend.accelerator.seed == torch.initial_seed()


def test_what_is_refused_sets_nothing_up():
    backend = Recording()
    assert "torchrun --nproc-per-node=3" in refusal(start, backend, 3)
    assert "bf16-mixed" in refusal(start, backend, precision="bf17")
    assert "timeout" in refusal(start, backend, timeout=-1)
    assert backend.calls == []


def test_a_process_group_that_the_environment_does_not_describe_is_refused():
    group = {"is_initialized": lambda: True, "get_world_size": lambda: 2}
    with mock.patch.multiple(torch.distributed, **group):
        assert "Set RANK, LOCAL_RANK and WORLD_SIZE" in refusal(start, "cpu")


def test_a_model_keeps_its_parameters_on_a_device_where_torch_would_replace_them():
    first, second, plain_to, seen = nn.LSTM(2, 2), nn.Linear(2, 8), nn.Module.to, []
    shared = second.weight = first.weight_ih_l0
    shared.is_exempt, before = True, list(first.parameters())
    shared.register_hook(seen.append)
    with contextlib.ExitStack() as cleanups:
        keep_parameters_on(torch.device("meta"), cleanups)
        first.to("meta")
        assert list(map(id, first.parameters())) == list(map(id, before))
        assert (second.weight.is_meta, shared.is_exempt) == (True, True)
        second.to("meta")(torch.ones(2, device="meta")).sum().backward()
        assert len(seen) == 1

        viewed = nn.Linear(2, 2)
        _rows = viewed.weight[0], viewed.weight[1]
        assert "Linear.weight cannot be moved" in refusal(viewed.to, "meta")
    assert nn.Module.to is plain_to


@pytest.mark.parametrize("name", ["accelerate", "deepspeed.bridge", "transformers"])
def test_a_missing_framework_names_its_extra(name):
    with (
        mock.patch("torchbay.integrations.bridge.is_installed", return_value=False),
        pytest.raises(ModuleNotFoundError, match=f"torchbay's '{name.partition('.')[0]}' extra"),
    ):
        importlib.import_module(f"torchbay.integrations.{name}")
