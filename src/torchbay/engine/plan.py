"""Everything that is settled before a run starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import attrs
import torch

from torchbay.core.options import positive_number, whole_number
from torchbay.engine.devices import torch_devices
from torchbay.engine.precision import precision_name, require_autocast, require_claim
from torchbay.errors import MisconfigurationException
from torchbay.launch.torchrun import Torchrun
from torchbay.selection.backend import Backend
from torchbay.selection.placement import Placement, place
from torchbay.strategies.choice import choose_strategy
from torchbay.strategies.protocols import Strategy

if TYPE_CHECKING:
    from torchbay.engine.worker import Worker

R = TypeVar("R")

_SEEDS = 2**64


@attrs.frozen
class Plan:
    placement: Placement
    backend: Backend
    strategy_name: str
    strategy: Strategy
    precision: str
    seed: int
    timeout: float
    torchrun: Torchrun | None
    #: How long workers get to end after SIGTERM.
    grace_seconds: float = 2.0

    @classmethod
    def of(
        cls,
        *,
        accelerator: object,
        devices: object,
        strategy: object,
        precision: object,
        seed: object,
        timeout: object,
        registry: object,
    ) -> Plan:
        """Check the user's options, and refuse a combination that cannot work."""
        precision = precision_name(precision)
        timeout = positive_number("timeout", timeout)
        seed = whole_number("seed", seed, least=0)
        if seed >= _SEEDS:
            raise MisconfigurationException(f"seed={seed}: torch takes 64 bits. Pass less.")
        torchrun = Torchrun.detect()
        placement = place(accelerator, devices, registry, torchrun.local_size if torchrun else None)
        count = len(placement.parallel_devices)
        if torchrun:
            torchrun.require_count(count, devices)
        backend = Backend(placement.name, placement.accelerator)
        name, chosen = choose_strategy(strategy, backend, torchrun.size if torchrun else count)
        require_claim(backend, precision)
        return cls(placement, backend, name, chosen, precision, seed, timeout, torchrun)

    @property
    def devices(self) -> list[torch.device]:
        return torch_devices(self.placement)

    def run(self, job: Callable[[Worker], R]) -> list[R]:
        # A backend with claims has been asked, and its device may not exist before set-up.
        if self.backend.hooks.supported_precisions is None:
            require_autocast(self.devices[0].type, self.precision)
        return self.strategy.launch(self, job)
