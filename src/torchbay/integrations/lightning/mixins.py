"""What the strategies for the Trainer and for Fabric share. Lightning gives them no common base."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchbay.distributed.groups import broadcast_from_main
from torchbay.integrations.lightning.adapter import Options
from torchbay.integrations.parameters import move_keeping_parameters
from torchbay.strategies.fsdp.units import shard

S = TypeVar("S", bound="BackendMixin")


if TYPE_CHECKING:

    class _LightningStrategy:
        """What the mixins use of a strategy. Any: the two families declare these separately."""

        cluster_environment: Any
        num_nodes: Any
        num_processes: Any

        def _configure_launcher(self) -> None: ...
        def optimizer_step(self, *args: Any, **kwargs: Any) -> Any: ...

else:
    _LightningStrategy = object


class BackendMixin(_LightningStrategy):
    options: Options

    # Any: the arguments go to Lightning unchanged, and so does its result.
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self.options.bridge.mark_step()
        return result


class DistributedMixin(BackendMixin):
    def _configure_launcher(self) -> None:
        self.options.require_job(self.cluster_environment, self.num_nodes * self.num_processes)
        super()._configure_launcher()

    def _get_process_group_backend(self) -> str:
        return self.options.bridge.distributed_backend()


class FsdpMixin(DistributedMixin):
    def _configure_launcher(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super()._configure_launcher()


def build_strategy(
    options: Options,
    single: Callable[[torch.device], S],
    ddp: Callable[[], S],
    fsdp: Callable[[], S],
) -> S:
    if options.strategy == "single":
        chosen = single(options.bridge.devices[0])
    else:
        chosen = ddp() if options.strategy == "ddp" else fsdp()
    chosen.options = options
    return chosen


def shard_for_lightning(model: nn.Module, device: torch.device, mesh: DeviceMesh) -> None:
    """Split the model in place, unless its owner or an earlier run has."""
    if not isinstance(model, FSDPModule):
        move_keeping_parameters(model, device)
        # DDP does this itself. FSDP would join pieces of each rank's own initial weights.
        broadcast_from_main([*model.parameters(), *model.buffers()])
        shard(model, mesh["data_parallel"])
