"""Tensors that are not plain: those split among the ranks, and a device's own subclass."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, TypeGuard

import attrs
import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# torch has no public way to read a tensor's hooks.
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def is_devices_subclass(tensor: torch.Tensor) -> bool:
    """Whether its class is not torch's only because all tensors on its device have that one."""
    kind = type(tensor)
    if kind is torch.Tensor or kind is torch.nn.Parameter or tensor.is_cpu:
        return False
    return kind is _class_on(tensor.device)


@functools.cache
def _class_on(device: torch.device) -> type:
    return type(torch.zeros(1, device="cpu").to(device))


def own_attributes(tensor: torch.Tensor) -> dict[str, object]:
    """Those that the program gave it, and not those in which a subclass keeps its values."""
    if not is_devices_subclass(tensor):
        return dict(vars(tensor))
    inherent = vars(torch.nn.Parameter(tensor.detach(), requires_grad=False))
    return {name: value for name, value in vars(tensor).items() if name not in inherent}


def dress(parameter: torch.Tensor, attributes: dict[str, object], hooked: torch.Tensor) -> None:
    """Give a parameter those attributes, and the hooks of `hooked`, whose handles still work."""
    vars(parameter).update(attributes)
    for name in HOOKS:
        if hooks := getattr(hooked, name):
            setattr(parameter, name, hooks)


def is_sharded(value: object) -> TypeGuard[DTensor]:
    # The module is slow to import, and nothing is sharded before somebody has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def split_like(tensor: torch.Tensor, pattern: object) -> torch.Tensor:
    """This rank's part of a tensor that all ranks hold, if `pattern` is sharded."""
    if not is_sharded(pattern) or tensor.shape != pattern.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, pattern.device_mesh, pattern.placements, src_data_rank=None)


@attrs.frozen
class Block:
    """The part of a tensor that this rank holds."""

    tensor: torch.Tensor
    #: Where it starts in the whole tensor.
    offsets: tuple[int, ...]
    #: Whether this is the first of the ranks that hold the same part.
    is_first_replica: bool


def is_in_blocks(tensor: torch.Tensor) -> bool:
    """Whether each rank holds one block of the values, and not a summand or scattered rows."""
    if not is_sharded(tensor):
        return True
    from torch.distributed.tensor import Replicate, Shard

    return all(type(each) in (Replicate, Shard) for each in tensor.placements)


def local_block(tensor: torch.Tensor) -> Block:
    """This rank's block, in the tensor's own memory. Of a plain tensor, that is all."""
    if not is_sharded(tensor):
        return Block(tensor.detach(), (0,) * tensor.ndim, is_first_replica=True)
    (chunk,) = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]  # unannotated
    place = tensor.device_mesh.get_coordinate()
    is_first = place is not None and not any(
        index for index, each in zip(place, tensor.placements, strict=True) if each.is_replicate()
    )
    with torch.no_grad():
        return Block(tensor.to_local().detach(), tuple(chunk.offsets), is_first)


def empty_like(pattern: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An uninitialized tensor on the same device, and sharded in the same way."""
    local = torch.empty_like(local_block(pattern).tensor, dtype=dtype)
    if not is_sharded(pattern):
        return local
    from torch.distributed.tensor import DTensor

    mesh, placements = pattern.device_mesh, pattern.placements
    return DTensor.from_local(local, mesh, placements, shape=pattern.shape, stride=pattern.stride())
