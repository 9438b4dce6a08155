"""A backend for any kind of device that a vendor has added to torch, such as ``npu``."""

import sys

import attrs
import torch

from torchbay.accelerators.device_modules import device_module, memory_stats
from torchbay.accelerators.probing import existing_indices
from torchbay.protocols import Devices


@attrs.frozen
class VendorDevice:
    kind: str

    def parse_devices(self, devices: Devices) -> list[int]:
        return existing_indices(devices, self.auto_device_count())

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device(self.kind, index) for index in devices]

    def auto_device_count(self) -> int:
        return int(torch.get_device_module(self.kind).device_count())

    def is_available(self) -> bool:
        return bool(torch.get_device_module(self.kind).is_available())

    def unavailable_reason(self) -> str:
        return f"torch.{self.kind}.is_available() is false"

    def auto_priority(self) -> int:
        return 1

    def synchronize(self, device: torch.device) -> None:
        if synchronize := getattr(device_module(self.kind), "synchronize", None):
            synchronize()

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        return memory_stats(device)


def vendor_kind() -> str | None:
    """The kind of device that this torch has been built or extended for, if any."""
    device = torch.accelerator.current_accelerator()
    return device.type if device is not None and device_module(device.type) else None


def provider_of(kind: str) -> str | None:
    """The module whose import gives torch that kind of device, for new processes to import."""
    name = getattr(getattr(device_module(kind), "is_available", None), "__module__", None)
    return name if name in sys.modules and name != "__main__" else None
