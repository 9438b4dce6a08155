"""Graphcore IPUs: found and selected through poptorch, but never trained on."""

from typing import NoReturn

import torch

from torchbay.accelerators.probing import existing_indices, import_problem
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices

_WHY_NOT = "poptorch's last release (SDK 3.4) needs torch 2.0, and torchbay needs 2.9 or later"
_LARGEST_POD = 256


class Ipu:
    def parse_devices(self, devices: Devices) -> list[int]:
        indices = existing_indices(devices, self.auto_device_count())
        if len(indices).bit_count() != 1:
            raise MisconfigurationException(
                f"{len(indices)} IPUs were asked for, but the count must be a power of two. "
                "Ask for 1, 2, 4 and so on."
            )
        return indices

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("ipu", index) for index in devices]

    def auto_device_count(self) -> int:
        import poptorch

        # There is no count, only a probe for a group of some size.
        count = 0
        while count < _LARGEST_POD and poptorch.ipuHardwareIsAvailable(max(1, 2 * count)):
            count = max(1, 2 * count)
        return count

    def is_available(self) -> bool:
        return self.unavailable_reason() is None

    def unavailable_reason(self) -> str | None:
        if problem := import_problem("poptorch"):
            return f"{problem}; {_WHY_NOT}"
        return None if self.auto_device_count() else "poptorch finds no IPU"

    def supported_strategies(self) -> NoReturn:
        _refuse()

    def setup_environment(self, root_device: torch.device) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise MisconfigurationException(
        f"torchbay cannot train on an IPU: {_WHY_NOT}. "
        "Use poptorch.trainingModel with torch 2.0, or choose another backend."
    )
