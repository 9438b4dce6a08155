"""Everything that is settled before a run starts."""

import attrs
import torch

from torchbay.errors import ContractError
from torchbay.launch.clusters import Cluster
from torchbay.launch.config import LaunchConfig
from torchbay.selection.backend import Backend
from torchbay.selection.placement import Placement
from torchbay.strategies.protocols import Strategy, StrategyTarget, SupportsSharding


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
