"""Everything that is settled before a run starts."""

from __future__ import annotations

import attrs
import torch

from torchbay.core.options import positive_number, whole_number
from torchbay.engine.precision import precision_name, require_claim
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.launch.clusters import Cluster, detect_cluster
from torchbay.launch.config import LaunchConfig
from torchbay.launch.joining import place_in
from torchbay.selection.backend import Backend
from torchbay.selection.placement import Placement
from torchbay.strategies.choice import choose_strategy
from torchbay.strategies.protocols import Strategy, StrategyTarget, SupportsSharding

_SEEDS = 2**64
# About 30 years. torch counts a deadline in nanoseconds, in 64 bits.
_LONGEST_TIMEOUT = 10**9


@attrs.frozen
class Plan:
    placement: Placement
    backend: Backend
    strategy: Strategy
    precision: str
    seed: int
    timeout: float
    cluster: Cluster | None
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
        timeout = positive_number("timeout", timeout, most=_LONGEST_TIMEOUT)
        seed = whole_number("seed", seed, least=0, most=_SEEDS**2)
        if seed >= _SEEDS:
            raise MisconfigurationException(
                f"seed={seed}: a seed must be below 2**64. Pass a smaller one."
            )
        cluster = detect_cluster()
        placement = place_in(cluster, accelerator, devices, registry)
        count = len(placement.parallel_devices)
        backend = Backend(placement.name, placement.accelerator)
        chosen = choose_strategy(strategy, backend, cluster.size if cluster else count)
        require_claim(backend, precision)
        return cls(placement, backend, chosen.strategy, precision, seed, timeout, cluster)

    @property
    def devices(self) -> list[torch.device]:
        return torch_devices(self.placement)

    @property
    def world_size(self) -> int:
        """The devices on all machines."""
        return self.cluster.size if self.cluster else len(self.placement.parallel_devices)

    @property
    def target(self) -> StrategyTarget:
        return StrategyTarget(
            accelerator=self.placement.accelerator,
            devices=tuple(self.devices),
            world_size=self.world_size,
            precision=self.precision,
        )

    @property
    def shards_model(self) -> bool:
        strategy: object = self.strategy
        return isinstance(strategy, SupportsSharding) and strategy.shards_model(self.target)

    @property
    def launch_config(self) -> LaunchConfig:
        return LaunchConfig(
            devices=self.devices,
            timeout=self.timeout,
            backend=self.backend,
            cluster=self.cluster,
            grace_seconds=self.grace_seconds,
        )


def torch_devices(placement: Placement) -> list[torch.device]:
    return [_torch_device(placement.name, device) for device in placement.parallel_devices]


def _torch_device(backend: str, device: object) -> torch.device:
    problem = (
        f"The backend {backend!r} gave the device {device!r}, but a run needs a torch.device or "
        "a string that names one. Return those from get_parallel_devices."
    )
    # torch would read a bare index as one of its default accelerator's.
    if not isinstance(device, str | torch.device):
        raise ContractError(problem)
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ContractError(problem) from error
