"""A backend for any kind of device that a vendor has added to torch, such as ``npu``.

Registering it must not load torch, so each function imports what it needs.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import attrs

from torchbay.accelerators.probing import existing_indices
from torchbay.protocols import Devices

if TYPE_CHECKING:
    import torch


@attrs.frozen
class VendorDevice:
    """A device that has a module in torch, such as ``torch.npu``.

    Register it as it is, or subclass it to add hooks.
    """

    #: The device's type in torch, such as ``"npu"``.
    kind: str

    def parse_devices(self, devices: Devices) -> list[int]:
        """The indices, if the module counts that many devices."""
        return existing_indices(devices, self.auto_device_count())

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        """The devices of this kind with those indices."""
        import torch

        return [torch.device(self.kind, index) for index in devices]

    def auto_device_count(self) -> int:
        """The module's ``device_count()``, or 1 if it has no such function."""
        from torchbay.accelerators.device_modules import device_count

        return device_count(self.kind)

    def is_available(self) -> bool:
        """The module's ``is_available()``, or else whether it counts a device."""
        from torchbay.accelerators.device_modules import function

        ask = function(self.kind, "is_available") or self.auto_device_count
        return bool(ask())

    def unavailable_reason(self) -> str:
        """Whether the module is missing, or shows no device."""
        from torchbay.accelerators.device_modules import device_module

        if device_module(self.kind) is None:
            return f"torch has no module for {self.kind!r} devices; import the vendor's package"
        return f"torch.{self.kind}.is_available() is false"

    def auto_priority(self) -> int:
        """Just above the CPU's."""
        return 1

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        """The memory figures that the module or ``torch.accelerator`` has."""
        from torchbay.accelerators.device_modules import memory_stats

        return memory_stats(device)


def vendor_kind() -> str | None:
    """The kind of device that this torch has been built or extended for, if any."""
    from torchbay.accelerators.device_modules import accelerator_kind, device_module

    kind = accelerator_kind()
    return kind if kind and device_module(kind) else None


def provider_of(kind: str) -> str | None:
    """The module whose import gives torch that kind of device, for new processes to import."""
    from torchbay.accelerators.device_modules import function

    for each in ("is_available", "device_count", "set_device", "manual_seed_all"):
        name = getattr(function(kind, each), "__module__", None)
        if name in sys.modules and name != "__main__":
            return str(name)
    return None
