"""Parameters, gradients and optimizer state split among the devices, by torch's FSDP2."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
from torch import nn

from torchbay.distributed.dtensors import is_sharded
from torchbay.errors import MisconfigurationException
from torchbay.strategies.buffers import BufferSync
from torchbay.strategies.choice import has_streams
from torchbay.strategies.protocols import (
    OptimizerStep,
    StrategyContext,
    StrategyRuntime,
    StrategyTarget,
)
from torchbay.strategies.single import SingleRuntime

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@attrs.frozen
class FSDP:
    """Parameters, gradients and optimizer state split among the devices, by torch's FSDP2."""

    def check_target(self, target: StrategyTarget) -> None:
        kind = target.devices[0].type
        if target.world_size > 1 and not has_streams(kind):
            raise MisconfigurationException(
                f"strategy='fsdp' needs streams, and torch has none for {kind} devices. "
                "Use strategy='ddp'."
            )

    def shards_model(self, target: StrategyTarget) -> bool:
        return target.world_size > 1

    def start(self, context: StrategyContext) -> StrategyRuntime:
        return _FSDPRuntime(context) if context.collectives.world_size > 1 else SingleRuntime()


class _FSDPRuntime(SingleRuntime):
    """`no_sync` does nothing: holding gradients back would keep them whole."""

    def __init__(self, context: StrategyContext) -> None:
        self._context = context
        self._sharded: dict[nn.Module, FSDPModule] = {}
        self._buffers: dict[nn.Module, BufferSync] = {}

    def prepare(self, model: nn.Module) -> None:
        # These take a second to import, which the launching process can do without.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self._buffers[model] = BufferSync(model, self._context.collectives)
        if model in self._sharded:
            self._sharded[model].reshard()
            if added := [name for name, each in model.named_parameters() if not is_sharded(each)]:
                raise MisconfigurationException(
                    f"strategy='fsdp' cannot take on the parameters {added[:5]}, which were added "
                    "after prepare. Build the whole model first, or prepare the new part apart."
                )
            return
        if scalars := [name for name, each in model.named_parameters() if each.ndim == 0]:
            raise MisconfigurationException(
                f"strategy='fsdp' cannot split the parameters {scalars}, which have no dimension. "
                "Give them the shape (1,), or use strategy='ddp'."
            )
        mesh = init_device_mesh(self._context.device.type, (self._context.collectives.world_size,))
        uses = collections.Counter(_parameter_uses(model))
        for block in list(_blocks(model)):
            own = collections.Counter(_parameter_uses(block))
            # A weight that is tied to one outside stays with the whole model.
            if own and all(uses[parameter] == count for parameter, count in own.items()):
                fully_shard(block, mesh=mesh)
        self._sharded[model] = fully_shard(model, mesh=mesh)

    def before_step(self, step: OptimizerStep) -> None:
        # A forward pass without a backward one leaves whole copies, which the step would outdate.
        for model in step.models:
            self._sharded[model].reshard()

    def after_step(self, step: OptimizerStep) -> None:
        for model in step.models:
            self._buffers[model]()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated blocks of a model, which are gathered one at a time."""
    for child in module.children():
        is_block = isinstance(module, _CONTAINERS) and any(True for _ in child.children())
        if is_block and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def _parameter_uses(module: nn.Module) -> Iterator[int]:
    return (id(each) for _, each in module.named_parameters(remove_duplicate=False))
