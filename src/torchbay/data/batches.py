"""Looking inside a batch, whatever containers it is made of."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, Protocol, TypeVar

import attrs
import numpy as np
import torch
from torch import Tensor

B = TypeVar("B")

_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


class Mover(Protocol):
    def __call__(self, batch: B, /) -> B: ...


def mover(device: torch.device, *, pinned: bool = False) -> Mover:
    """A function that moves a batch to `device`."""

    # Any: the result has the argument's type, which a branch for each type cannot show.
    def move(batch: Any) -> Any:
        # Exact types come first: this runs on every step, and torch's tree_map is far slower.
        kind = type(batch)
        if kind is Tensor or isinstance(batch, Tensor):
            if batch.device == device:
                return batch
            return batch.to(device, non_blocking=pinned and batch.is_cpu)
        if kind is tuple:
            return tuple([move(part) for part in batch])
        if kind is list:
            return [move(part) for part in batch]
        if kind is dict:
            return {key: move(part) for key, part in batch.items()}
        if isinstance(batch, Mapping) or not callable(getattr(batch, "to", None)):
            return _with_parts(batch, move)
        # Some objects move in place, and some of those return nothing.
        twin = copy.deepcopy(batch, {id(each): each for each in _held_tensors(batch)})
        moved = twin.to(device)
        return twin if moved is None else moved

    return move


def count_samples(batch: object) -> int:
    """The length of the batch's first tensor or array. Without one, its own length, or 1."""
    first = batch[0] if type(batch) in (tuple, list) and batch else batch  # type: ignore[index]
    if type(first) is Tensor and first.ndim:
        return first.shape[0]
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    column = next(iter(batch.values()), None) if isinstance(batch, Mapping) else batch
    return len(column) if isinstance(column, _COLLECTIONS) and isinstance(column, Sized) else 1


def leaves(batch: object) -> Iterator[object]:
    parts = _parts(batch)
    if parts is None and not isinstance(batch, Tensor) and hasattr(batch, "to"):
        parts = list(getattr(batch, "__dict__", {}).values())
    if parts is None:
        yield batch
    for part in parts or ():
        yield from leaves(part)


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
