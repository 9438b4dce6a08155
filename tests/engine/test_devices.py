"""What the Engine does where a device is not like the CPU. The meta device stands in for one."""

import contextlib

import pytest
import torch
from torch import nn

from tests.support.backends import Host
from tests.support.training import fit, loader, net
from torchbay import Engine, MisconfigurationException, VendorDevice, registry, resolve
from torchbay.accelerators import device_modules
from torchbay.engine.models import move_model, successors
from torchbay.trainer.model_state import borrowed

META = torch.device("meta")


def test_a_new_parameter_has_the_old_ones_hooks_and_their_handles_work():
    model, calls = nn.Linear(2, 2), []
    handle = model.weight.register_hook(lambda gradient: calls.append("gradient"))
    model.weight.register_post_accumulate_grad_hook(lambda weight: calls.append("accumulated"))
    move_model(model, META)
    model.weight.sum().backward()
    handle.remove()
    model.weight.sum().backward()
    assert calls == ["gradient", "accumulated", "accumulated"]


def test_a_borrowed_model_is_moved_afresh_each_time():
    model = nn.Linear(2, 2)
    original = model.weight
    with borrowed(model):
        successors[original] = model.weight = nn.Parameter(original.detach().clone())
    original.data.zero_()
    move_model(model, torch.device("cpu"))
    assert model.weight is original


def test_a_loader_starts_under_another_default_device():
    batches = loader(6, 2)

    def count(worker):
        with META:
            return len(list(worker.prepare_loader(batches)))

    assert Engine(accelerator="cpu").spawn(count) == [3]


def test_to_device_blocks_because_the_caller_may_refill_its_buffer(monkeypatch):
    class Pinning(Host):
        def get_parallel_devices(self, devices):
            return [META]

        def pinned_transfers(self):
            return True

    def job(worker):
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
        return worker.to_device(torch.ones(1))

    assert Engine(accelerator=Pinning()).spawn(job) == [False]


def test_weights_whose_gradients_cannot_be_unscaled_are_refused():
    with pytest.raises(MisconfigurationException, match=r"Call model\.float"):
        fit(net().half(), loader(4, 4), precision="16-mixed")


@pytest.mark.parametrize("said", ["Backend doesn't support synchronizing", "an illegal address"])
def test_waiting_through_torch_accelerator_hides_only_its_absence(monkeypatch, said):
    def synchronize(device):
        raise RuntimeError(said)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: META)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    with pytest.raises(RuntimeError) if "illegal" in said else contextlib.nullcontext():
        device_modules.synchronize(META)


def test_a_vendors_device_whose_package_is_not_imported_says_so():
    with registry.isolated():
        registry.register("npu", VendorDevice, kind="npu")
        with pytest.raises(MisconfigurationException, match="import the vendor's package"):
            resolve("npu")
