"""Walking a batch, a state or any other tree of values, whatever containers it is made of."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np
from torch import Tensor

#: The keys and indices that lead to a value.
KeyPath: TypeAlias = tuple[object, ...]

COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_EDITABLE = (dict, list, set, collections.UserDict, collections.UserList, types.SimpleNamespace)
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def field_names(record: object) -> list[str] | None:
    """The fields of a dataclass or an attrs instance; ``None`` for anything else."""
    kind = type(record)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return [field.name for field in attrs.fields(kind)] if attrs.has(kind) else None


def parts(tree: object) -> Iterable[tuple[object, object]] | None:
    """A container's keys and values; ``None`` for a leaf."""
    if isinstance(tree, Tensor) or type(tree) in _SCALARS:
        return None
    if isinstance(tree, COLLECTIONS):
        return enumerate(tree)
    if isinstance(tree, Mapping):
        return tree.items()
    if isinstance(tree, types.SimpleNamespace):
        return vars(tree).items()
    names = field_names(tree)
    return None if names is None else [(name, getattr(tree, name, None)) for name in names]


def leaves(tree: object) -> Iterator[object]:
    """What the containers hold, in order. A container that comes twice is opened once.

    An object with a ``to`` method, such as a graph batch, is a container of its attributes.
    """
    opened: dict[int, object] = {}
    waiting = [tree]
    while waiting:
        each = waiting.pop()
        held = parts(each)
        if held is None and not isinstance(each, Tensor) and hasattr(each, "to"):
            held = getattr(each, "__dict__", {}).items()
        if held is None:
            yield each
        elif id(each) not in opened:
            opened[id(each)] = each  # Kept alive, so that its id is not used again.
            waiting += reversed([part for _, part in held])


def tensors(tree: object) -> list[Tensor]:
    return [each for each in leaves(tree) if isinstance(each, Tensor)]


# Any, here and below: the result has the argument's containers, and `is_leaf` picks the types.
def map_leaves(
    tree: Any,
    change: Callable[[Any, KeyPath], object],
    is_leaf: Callable[[object], bool],
    deepest: int | None = None,
) -> Any:
    """The tree with those leaves changed. Past `deepest` levels, it raises `RecursionError`."""
    # By id, so that a part which is held many times costs no more than one that is held once.
    done: dict[int, tuple[object, object]] = {}
    return _mapped(tree, (), change, is_leaf, deepest, done)


# Not a closure: one that calls itself would keep the tensors until the next garbage collection.
def _mapped(
    each: Any,
    at: KeyPath,
    change: Callable[[Any, KeyPath], object],
    is_leaf: Callable[[object], bool],
    deepest: int | None,
    done: dict[int, tuple[object, object]],
) -> object:
    if type(each) in _SCALARS:
        return each
    if is_leaf(each):
        return change(each, at)
    if id(each) not in done and (held := parts(each)) is not None:
        if deepest is not None and len(at) >= deepest:
            raise RecursionError
        changed = [
            (key, part, _mapped(part, (*at, key), change, is_leaf, deepest, done))
            for key, part in held
        ]
        done[id(each)] = each, _rebuilt(each, changed)
    return done.get(id(each), (each, each))[1]


def map_tensors(tree: Any, change: Callable[[Tensor, KeyPath], object]) -> Any:
    """The tree with each tensor changed, and with NumPy's scalars as Python's."""
    return map_leaves(
        tree,
        lambda leaf, at: change(leaf, at) if isinstance(leaf, Tensor) else leaf.item(),
        lambda each: isinstance(each, Tensor | np.generic),
    )


def tensors_by_path(tree: object) -> dict[KeyPath, Tensor]:
    found: dict[KeyPath, Tensor] = {}
    map_tensors(tree, lambda tensor, at: found.setdefault(at, tensor))
    return found


def _rebuilt(tree: Any, changed: list[tuple[object, object, object]]) -> object:
    """A container of the same type, given each key with its old and new part."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([new for *_, new in changed])
    if kind is dict or kind is collections.OrderedDict:
        twin = copy.copy(tree)  # A model's state carries its layers' versions in an attribute.
        twin.update((key, new) for key, _, new in changed)
        return twin
    if all(old is new for _, old, new in changed) and not isinstance(tree, _EDITABLE):
        return tree
    if kind is types.MappingProxyType:
        return kind({key: new for key, _, new in changed})
    memo = {id(old): new for _, old, new in changed}
    if isinstance(tree, collections.UserDict):  # Such as a tokenizer's, whose extras are large.
        twin = copy.copy(tree)
        twin.data = {key: memo.get(id(part), part) for key, part in tree.data.items()}
        return twin
    # deepcopy takes whatever is in its memo as copied already, and calls no constructor.
    return copy.deepcopy(tree, memo)
