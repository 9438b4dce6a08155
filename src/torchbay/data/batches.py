"""Moving, pinning, copying and counting a batch."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sized
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbay.core.messages import warn
from torchbay.distributed.trees import COLLECTIONS, KeyPath, leaves, map_leaves, tensors
from torchbay.errors import ContractError

B = TypeVar("B")

DEEPEST = 100


class Mover(Protocol):
    def __call__(self, batch: B, /) -> B: ...


def mover(device: torch.device, *, pinned: bool = False) -> Mover:
    """A function that moves a batch to `device`."""
    has_float64 = functools.cache(lambda: _has_float64(device))
    to_host = device.type == "cpu"

    def move_tensor(tensor: Tensor) -> Tensor:
        if tensor.device == device:
            return tensor
        if tensor.dtype == torch.float64 and not has_float64():
            warn(
                f"A batch holds a float64 tensor, which {device.type} devices do not support, so "
                "it is converted to float32. Collated Python floats are float64: convert them in "
                "the data set."
            )
            tensor = tensor.float()
        return tensor.to(device, non_blocking=pinned and tensor.is_cpu)

    def move_object(batch: Any) -> object:
        # Some objects move in place, and some of those return nothing.
        twin = copy.deepcopy(batch, {id(each): each for each in tensors(batch)})
        moved = twin.to(device)
        return twin if moved is None else moved

    # Any: the result has the argument's type, which a branch for each type cannot show.
    def move(batch: Any) -> Any:
        # This runs on every step, and a walk is far slower. A flat batch that is in
        # place needs only a new container.
        kind = type(batch)
        if kind is tuple or kind is list or kind is dict:
            for part in batch.values() if kind is dict else batch:
                if type(part) is not Tensor or not (
                    part.is_cpu if to_host else part.device == device
                ):
                    break
            else:
                return batch if kind is tuple else batch.copy()
        return _map_tensors(batch, move_tensor, "to", move_object)

    return move


def pin(batch: object) -> object:
    """The batch with its dense host tensors in pinned memory. No others can be pinned."""

    def pin_tensor(tensor: Tensor) -> Tensor:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not (tensor.is_cpu and is_dense):
            return tensor
        # Pinning keeps the strides, and cannot write to those of an expanded tensor.
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()

    return _map_tensors(batch, pin_tensor, "pin_memory", operator.methodcaller("pin_memory"))


def clone(batch: Any) -> Any:  # Any: as for `mover`.
    """A copy that stays as it is when the loader refills the batch, and that a step may edit."""
    kind = type(batch)
    if kind is tuple or kind is list:  # This runs on every step, and a walk is far slower.
        copies = [each.clone() for each in batch if type(each) is Tensor and not each.requires_grad]
        if len(copies) == len(batch):
            return copies if kind is list else tuple(copies)
    return _map_tensors(batch, _cloned_array, "to", _cloned_object, (Tensor, np.ndarray))


def _cloned_array(array: Any) -> object:  # Any: a tensor or an array.
    if isinstance(array, np.ndarray):
        return array.copy()
    return array if array.requires_grad else array.clone()


def _cloned_object(batch: object) -> object:
    return copy.deepcopy(batch, {id(each): _cloned_array(each) for each in tensors(batch)})


def count_samples(batch: Any) -> int:  # Any: its exact type is tested, which is fastest.
    """The length of the batch's first tensor or array. Without one, its own length, or 1."""
    first, kind = batch, type(batch)
    if (kind is tuple or kind is list) and batch:
        first = batch[0]
    elif kind is dict:
        first = next(iter(batch.values()), None)
    if type(first) is Tensor and (shape := first.shape):
        return shape[0]
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    column = next(iter(batch.values()), None) if isinstance(batch, Mapping) else batch
    return len(column) if isinstance(column, COLLECTIONS) and isinstance(column, Sized) else 1


def too_deep() -> ContractError:
    return ContractError(
        f"A batch is nested more than {DEEPEST} levels deep, or contains itself. Flatten it, or "
        "keep that part in an object of your own class."
    )


def _map_tensors(
    batch: object,
    change: Callable[[Any], object],
    method: str,
    change_object: Callable[[Any], object],
    kinds: tuple[type, ...] = (Tensor,),
) -> object:
    """Change each tensor. An object that has `method` goes whole to `change_object`."""

    def is_leaf(each: object) -> bool:
        has_method = callable(getattr(each, method, None)) and not isinstance(each, Mapping)
        return has_method or isinstance(each, kinds)

    def changed(leaf: object, at: KeyPath) -> object:
        return change(leaf) if isinstance(leaf, kinds) else change_object(leaf)

    try:
        return map_leaves(batch, changed, is_leaf, DEEPEST)
    except RecursionError:
        raise too_deep() from None


def _has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64).to(device)
    except (TypeError, RuntimeError):
        return False
    return True
