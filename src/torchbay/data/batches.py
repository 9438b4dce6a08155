"""Looking inside a batch, whatever containers it is made of."""

import collections
import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, Protocol, TypeVar, cast

import attrs
import numpy as np
import torch
from torch import Tensor

from torchbay.core.messages import warn
from torchbay.errors import ContractError

B = TypeVar("B")

DEEPEST = 100

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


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
        twin = copy.deepcopy(batch, {id(each): each for each in _held_tensors(batch)})
        moved = twin.to(device)
        return twin if moved is None else moved

    # Any: the result has the argument's type, which a branch for each type cannot show.
    def move(batch: Any) -> Any:
        # This runs on every step, and torch's tree_map is far slower. A flat batch that is in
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
        return tensor.pin_memory() if tensor.is_cpu and is_dense else tensor

    return _map_tensors(batch, pin_tensor, "pin_memory", operator.methodcaller("pin_memory"))


def clone(batch: B) -> B:
    """A copy that stays as it is when the loader refills its tensors and arrays."""

    def copied(array: Any) -> Any:  # Any: one of the two, as it came.
        return array.clone() if isinstance(array, Tensor) else array.copy()

    # The cast: containers keep their types.
    return cast(B, _map_tensors(batch, copied, "clone", lambda each: each, (Tensor, np.ndarray)))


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
    return len(column) if isinstance(column, _COLLECTIONS) and isinstance(column, Sized) else 1


def leaves(batch: object) -> Iterator[object]:
    """What the containers hold, in order. A container that comes twice is opened once."""
    opened: dict[int, object] = {}
    waiting = [batch]
    while waiting:
        each = waiting.pop()
        parts = None if isinstance(each, Tensor) else _parts(each)
        if parts is None and not isinstance(each, Tensor) and hasattr(each, "to"):
            parts = list(getattr(each, "__dict__", {}).values())
        if parts is None:
            yield each
        elif id(each) not in opened:
            opened[id(each)] = each  # Kept alive, so that its id is not used again.
            waiting += reversed(parts)


def is_many(index: object) -> bool:
    """Whether what a sampler gave is several indices, and not one."""
    return isinstance(index, list | tuple | range) or bool(getattr(index, "shape", ()))


def too_deep() -> ContractError:
    return ContractError(
        f"A batch is nested more than {DEEPEST} levels deep, or contains itself. Flatten it, or "
        "keep that part in an object of your own class."
    )


def field_names(record: object) -> list[str] | None:
    """The fields of a dataclass or an attrs instance; ``None`` for anything else."""
    kind = type(record)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return [field.name for field in attrs.fields(kind)] if attrs.has(kind) else None


def _parts(batch: object) -> list[object] | None:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, _COLLECTIONS):
        return list(batch)
    if isinstance(batch, types.SimpleNamespace):
        return list(vars(batch).values())
    names = field_names(batch)
    return None if names is None else [getattr(batch, name, None) for name in names]


def _held_tensors(batch: object) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


def _map_tensors(
    batch: object,
    change: Callable[[Any], object],
    method: str,
    change_object: Callable[[Any], object],
    kinds: tuple[type, ...] = (Tensor,),
) -> object:
    """Change each tensor. An object that has `method` goes whole to `change_object`."""
    # By id, so that a part which is held many times costs no more than one that is held once.
    done: dict[int, tuple[object, object]] = {}

    # Any: as for `mover`.
    def visit(each: Any, depth: int) -> object:
        if isinstance(each, kinds):
            return change(each)
        kind = type(each)
        if kind in _SCALARS:
            return each
        if id(each) in done:
            return done[id(each)][1]
        if depth > DEEPEST:
            raise too_deep()
        changed: object
        if kind is tuple or kind is list:
            changed = kind([visit(part, depth + 1) for part in each])
        elif kind is dict:
            changed = {key: visit(part, depth + 1) for key, part in each.items()}
        elif isinstance(each, Mapping) or not callable(getattr(each, method, None)):
            changed = _with_parts(each, lambda part: visit(part, depth + 1))
        else:
            changed = change_object(each)
        done[id(each)] = each, changed
        return changed

    try:
        return visit(batch, 1)
    finally:
        # `visit` refers to itself, and would keep the batch until the next garbage collection.
        done.clear()


def _has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64).to(device)
    except (TypeError, RuntimeError):
        return False
    return True


def _with_parts(batch: object, change: Callable[[object], object]) -> object:
    """A container of the same type with changed parts. No constructor is called."""
    parts = _parts(batch) or []
    changed = {id(part): change(part) for part in parts}
    if all(changed[id(part)] is part for part in parts):
        return batch
    if isinstance(batch, types.MappingProxyType):
        return types.MappingProxyType({key: changed[id(part)] for key, part in batch.items()})
    if isinstance(batch, collections.UserDict):  # Such as a tokenizer's, whose extras are large.
        twin = copy.copy(batch)
        twin.data = {key: changed.get(id(part), part) for key, part in batch.data.items()}
        return twin
    # deepcopy takes whatever is in its memo as copied already.
    return copy.deepcopy(batch, changed)
