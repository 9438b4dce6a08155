"""Parameters, gradients and optimizer state split among the devices, by torch's FSDP2."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from torchbay.accelerators.device_modules import device_module
from torchbay.distributed.broadcast import broadcast_from_main, start_equal
from torchbay.distributed.groups import Group
from torchbay.errors import MisconfigurationException
from torchbay.launch.local import run_ranks

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

    from torchbay.engine.plan import Plan
    from torchbay.engine.worker import Worker

R = TypeVar("R")

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class FSDP:
    def launch(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        kind = plan.devices[0].type
        if not hasattr(device_module(kind), "Stream"):
            raise MisconfigurationException(
                f"strategy='fsdp' needs streams, and torch has none for {kind} devices. "
                "Use strategy='ddp'."
            )
        return run_ranks(plan, job)

    def replicate(self, model: nn.Module, device: torch.device, group: Group) -> ShardedReplica:
        # These take a second to import, which the launching process can do without.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if scalars := [name for name, each in model.named_parameters() if each.ndim == 0]:
            raise MisconfigurationException(
                f"strategy='fsdp' cannot split the parameters {scalars}, which have no dimension. "
                "Give them the shape (1,), or use strategy='ddp'."
            )
        start_equal(model, group)
        mesh = init_device_mesh(device.type, (group.size,))
        uses = collections.Counter(_parameter_uses(model))
        for block in list(_blocks(model)):
            own = collections.Counter(_parameter_uses(block))
            # A weight that is tied to one outside stays with the whole model.
            if own and all(uses[parameter] == count for parameter, count in own.items()):
                fully_shard(block, mesh=mesh)
        return ShardedReplica(model, fully_shard(model, mesh=mesh))


class ShardedReplica:
    def __init__(self, model: nn.Module, sharded: FSDPModule) -> None:
        self._model, self._sharded = model, sharded

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Do nothing: holding gradients back would keep them whole, and sharding is the point."""
        yield

    def after_backward(self) -> None:
        """FSDP has averaged the gradients already."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        # A forward pass without a backward one leaves whole copies, which the step would outdate.
        self._sharded.reshard()

    def after_step(self) -> None:
        broadcast_from_main(list(self._model.buffers()))

    def release(self) -> None:
        """Sharding cannot be undone."""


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
