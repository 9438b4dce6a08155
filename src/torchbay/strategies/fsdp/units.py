"""Which parts of a model FSDP gathers one at a time, and sharding a model by them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, TypeAlias

from torch import nn

from torchbay.errors import MisconfigurationException

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Wrap: TypeAlias = Collection[type[nn.Module]] | Callable[[nn.Module], bool]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def units_of(model: nn.Module, wrap: Wrap | None = None) -> list[nn.Module]:
    """The modules to shard, inner ones first and the model itself last."""
    if scalars := [name for name, each in model.named_parameters() if each.ndim == 0]:
        raise MisconfigurationException(
            f"strategy='fsdp' cannot shard the parameters {scalars[:5]}, which are scalars. "
            "Give them the shape (1,), or use strategy='ddp'."
        )
    if wrap is None:
        chosen = list(_blocks(model))
    else:
        matches = wrap if callable(wrap) else lambda each: isinstance(each, tuple(wrap))
        chosen = [each for each in _inner_first(model) if matches(each)]
    uses = collections.Counter(_parameter_uses(model))
    units = []
    for module in dict.fromkeys(chosen):
        own = collections.Counter(_parameter_uses(module))
        # A weight that is tied to one outside stays with the enclosing unit.
        if own and module is not model and all(uses[each] == own[each] for each in own):
            units.append(module)
    return [*units, model]


def shard(model: nn.Module, mesh: DeviceMesh) -> None:
    """Shard a model that is on its device already, by the default units."""
    from torch.distributed.fsdp import fully_shard

    keep_recurrent_weights(model)
    for unit in units_of(model):
        fully_shard(unit, mesh=mesh)


def keep_recurrent_weights(model: nn.Module) -> None:
    """cuDNN would move them into one buffer, out of the memory that FSDP refills at each step."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place


def _leave_in_place() -> None:
    """cuDNN then copies the weights in each call."""


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated blocks of a model: the members of its containers that have parts."""
    for child in module.children():
        is_block = isinstance(module, _CONTAINERS) and any(True for _ in child.children())
        if is_block and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)


def _inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _inner_first(child)
    yield module


def _parameter_uses(module: nn.Module) -> Iterator[int]:
    return (id(each) for _, each in module.named_parameters(remove_duplicate=False))
