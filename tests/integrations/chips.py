"""Backends for the simulated device, and helpers for the scripts that use them."""

import importlib.util
import os

import pytest
import torch

from tests.support.backends import Recording
from tests.support.training import Tied, assert_same, loader, plain_loop, seeded
from torchbay import MisconfigurationException

DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Chip(Recording):
    """Leaves a file for each teardown, which comes only as the process exits."""

    def __init__(self, folder=None):
        from tests.support import sim  # noqa: F401 - the import gives torch the device

        super().__init__()
        self.folder = folder

    def get_parallel_devices(self, devices):
        return [torch.device("sim", index) for index in devices]

    def auto_device_count(self):
        return 2

    def teardown(self):
        super().teardown()
        if self.folder:
            with (self.folder / f"teardown-{rank()}").open("a") as file:
                file.write("teardown\n")


def rank():
    return int(os.environ.get("RANK", 0))


def needs(package):
    reason = f"needs {package}: run `tox -e slow`"
    return [
        pytest.mark.slow,
        pytest.mark.skipif(not importlib.util.find_spec(package), reason=reason),
    ]


def refusal(function, *args, **kwargs):
    with pytest.raises(MisconfigurationException) as raised:
        function(*args, **kwargs)
    return str(raised.value)


def on_host(weights):
    return {name: each.detach().cpu().clone() for name, each in weights.items()}


def watch(module):
    """A set that fills with the device and the type of each of the module's outputs."""
    seen = set()
    module.register_forward_hook(lambda _, __, out: seen.add((str(out.device), out.dtype)))
    return seen


def differ(first, second):
    return any(not torch.equal(first[name], second[name]) for name in first)


def assert_trained(result, device, precision):
    assert result["seen"] == {(device, DTYPES[precision])}
    assert result["tied"]
    tolerance = 1e-6 if precision == "32-true" else 5e-3
    assert_same(result["weights"], plain_loop(seeded(Tied), loader(32, 8)), tolerance)
