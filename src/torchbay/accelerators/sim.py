"""The backend of the simulated device. It loads `torchbay.sim` only when a device is asked for."""

import importlib
import sys
from types import ModuleType

import torch

from torchbay.accelerators.device_modules import memory_stats
from torchbay.accelerators.probing import existing_indices
from torchbay.protocols import Devices

KIND = "sim"
DEVICE_COUNT = 2

_PACKAGE = "torchbay.sim"
_FREE_SLOT = "privateuseone"


class Sim:
    """Unless the program has imported the device itself, torch offers it only during a run."""

    def __init__(self) -> None:
        self._before: object = None

    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, DEVICE_COUNT)

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        _load()
        return [torch.device(KIND, index) for index in devices]

    def auto_device_count(self) -> int:
        return DEVICE_COUNT

    def is_available(self) -> bool:
        return self.unavailable_reason() is None

    def unavailable_reason(self) -> str | None:
        return None if is_loaded() else why_it_cannot_load()

    def auto_priority(self) -> None:
        """``"auto"`` never picks it, although it is torch's own accelerator once it is loaded."""

    def setup_environment(self, root_device: torch.device) -> None:
        before = _load().switch_on(root_device)
        self._before = self._before or before

    def teardown(self) -> None:
        if self._before:
            _load().restore(self._before)
            self._before = None

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        return memory_stats(device)


def is_loaded() -> bool:
    return _PACKAGE in sys.modules


def why_it_cannot_load() -> str | None:
    if not hasattr(torch._C, "_acc"):  # noqa: SLF001 - no public way
        return f"a device written in Python needs torch 2.10, but this is {torch.__version__}"
    owner = torch._C._get_privateuse1_backend_name()  # noqa: SLF001 - no public way
    if owner != _FREE_SLOT or hasattr(torch, _FREE_SLOT):
        return f"torch has room for one added device, and {owner!r} has taken it"
    return None


def _load() -> ModuleType:
    was_loaded = is_loaded()
    presence = importlib.import_module(f"{_PACKAGE}.presence")
    if not was_loaded:
        presence.switch_off()
    return presence
