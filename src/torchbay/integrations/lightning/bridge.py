"""What Lightning's Trainer and Fabric both need to know of a backend."""

from __future__ import annotations

from typing import ClassVar, Literal

import attrs
import torch
import torch.distributed as dist
from lightning.fabric.accelerators.accelerator import Accelerator as FabricAccelerator

from torchbay.accelerators.device_modules import select
from torchbay.engine.devices import torch_devices
from torchbay.engine.precision import FULL, precision_name, require_autocast, require_claim
from torchbay.selection.backend import Backend
from torchbay.selection.placement import place
from torchbay.strategies.choice import choose_strategy


@attrs.frozen
class Bridge:
    backend: Backend
    devices: list[torch.device]
    #: ``None`` for full precision.
    mixed: Literal["16-mixed", "bf16-mixed"] | None

    @classmethod
    def of(
        cls, accelerator: object, devices: object, precision: object, registry: object
    ) -> Bridge:
        name = precision_name(precision)
        placement = place(accelerator, devices, registry)
        backend, found = Backend(placement.name, placement.accelerator), torch_devices(placement)
        choose_strategy("ddp" if len(found) > 1 else "auto", backend, len(found))
        require_claim(backend, name)
        if backend.hooks.supported_precisions is None:
            require_autocast(found[0].type, name)
        if name == FULL:
            return cls(backend, found, None)
        return cls(backend, found, "16-mixed" if name == "16-mixed" else "bf16-mixed")

    def distributed_backend(self) -> str:
        hook = self.backend.hooks.distributed_backend
        return hook() if hook else dist.get_default_backend_for_device(self.devices[0])

    def mark_step(self) -> None:
        if self.backend.hooks.mark_step:
            self.backend.hooks.mark_step()


class Adapter(FabricAccelerator):
    """Subclassed for each use, because Lightning asks its questions of the class."""

    bridge: ClassVar[Bridge]

    @classmethod
    def name(cls) -> str:
        return cls.bridge.backend.name

    @classmethod
    def is_available(cls) -> bool:
        return cls.bridge.backend.why_unavailable() is None

    @classmethod
    def auto_device_count(cls) -> int:
        return len(cls.bridge.devices)

    @classmethod
    def parse_devices(cls, devices: object) -> int:
        return len(cls.bridge.devices)

    @classmethod
    def get_parallel_devices(cls, devices: object) -> list[torch.device]:
        return list(cls.bridge.devices)

    def setup_device(self, device: torch.device) -> None:
        (self.bridge.backend.hooks.setup_environment or select)(device)

    def teardown(self) -> None:
        if teardown := self.bridge.backend.hooks.teardown:
            teardown()
