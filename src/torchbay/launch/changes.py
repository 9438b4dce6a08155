"""Repeating on the caller's objects what a worker did to its copies of them.

The worker notes all that the objects refer to, and how each part is reached. Afterwards it sends
the parts that differ. The caller reaches its own by the same steps and changes them in place, so
a list that the script also holds is filled as it would be on one device.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from torchbay.errors import MisconfigurationException
from torchbay.launch.pickling import Packer, Parcel, digest, load, pack
from torchbay.launch.references import ATOMS, Step, attributes, extended, referents, variables
from torchbay.launch.sources import is_own

_COLLECTIONS = (dict, list, set, collections.deque)
_OPEN = (
    *_COLLECTIONS,
    tuple,
    nn.Module,
    torch.optim.Optimizer,
    SimpleNamespace,
    MethodType,
    functools.partial,
)
_UNWATCHED = (ModuleType, logging.Logger, torch.utils.data.Dataset, torch.utils.data.DataLoader)
_MODEL_PARTS = ("_modules", "_parameters", "_buffers")


@attrs.frozen
class _Link:
    """How a part is reached: from the part of that number, or from the sequence of roots."""

    holder: int | None
    step: Step


@attrs.frozen
class _Change:
    part: int
    kind: Literal["set", "delete", "contents", "values", "state"]
    name: str = ""
    #: Any: what fits `kind`.
    value: Any = None


@attrs.frozen
class Lost:
    """A change that could not be brought back."""

    root: int
    name: str


@attrs.frozen
class Changes:
    links: list[_Link]
    parcel: Parcel
    lost: list[_Change]

    def apply(self, roots: Sequence[object]) -> list[Lost]:
        """In the caller."""
        parts = _Parts(tuple(roots), self.links)
        changes: list[_Change] = load(self.parcel, look_up=parts.get).values[0]
        targets = [parts.get(each.part) for each in changes]  # Before the steps lead elsewhere.
        missing = [each for each, target in zip(changes, targets, strict=True) if target is None]
        lost = [parts.describe(each) for each in (*self.lost, *missing)]
        for change, target in zip(changes, targets, strict=True):
            if target is not None:
                _apply(change, target)
        return lost


class Watch:
    """In the worker. The layers and weights of `fixed` may be referred to, but are not watched."""

    def __init__(self, roots: Sequence[object], fixed: nn.Module) -> None:
        self._values: list[object] = []
        self._links: list[_Link] = []
        self._numbers: dict[int, int] = {}
        self._before: dict[int, _Snapshot] = {}
        starts = [(_Link(None, Step("item", at)), each) for at, each in enumerate(roots)]
        self._walk([pair for pair in starts if pair[1] is fixed], _model_parts)
        self._walk(starts, self._watch)

    def _walk(
        self,
        starts: Iterable[tuple[_Link, object]],
        visit: Callable[[int, object], Iterable[tuple[Step, object]]],
    ) -> None:
        queue = collections.deque(starts)
        while queue:
            link, value = queue.popleft()
            if type(value) not in ATOMS and id(value) not in self._numbers:
                number = self._numbers[id(value)] = len(self._values)
                self._values.append(value)
                self._links.append(link)
                queue.extend((_Link(number, step), each) for step, each in visit(number, value))

    def _watch(self, number: int, value: object) -> Iterable[tuple[Step, object]]:
        is_root = self._links[number].holder is None
        if is_root or _is_watched(value):
            is_open = is_root or _is_open(value)
            self._before[number] = _Snapshot.of(value, is_open=is_open)
            if is_open:
                return referents(value)
        return ()

    def changes(self) -> Changes:
        found = [
            change
            for number, before in self._before.items()
            for change in before.changes(number, self._values[number])
        ]
        try:
            return Changes(self._links, pack("A change", found, keys=self._numbers), [])
        except MisconfigurationException:
            fits = [self._pickles(each) for each in found]
        sent = [each for each, fit in zip(found, fits, strict=True) if fit]
        lost = [
            attrs.evolve(each, value=None) for each, fit in zip(found, fits, strict=True) if not fit
        ]
        return Changes(self._links, pack("A change", sent, keys=self._numbers), lost)

    def _pickles(self, change: _Change) -> bool:
        try:
            Packer("It", keys=self._numbers).add(change)
        except MisconfigurationException:
            return False
        return True


@attrs.frozen
class _Snapshot:
    #: Attributes, or a function's variables.
    named: dict[str, object]
    #: A collection's members. A dict's are its keys and then its values.
    members: list[object]
    #: For an object that is not looked into.
    digest: bytes | None = None

    @classmethod
    def of(cls, value: object, *, is_open: bool) -> _Snapshot:
        if not is_open:
            return cls({}, [], digest(value.detach().cpu() if isinstance(value, Tensor) else value))
        members = list(value) if isinstance(value, _COLLECTIONS) else []
        members += value.values() if isinstance(value, dict) else ()
        named = variables(value) if isinstance(value, FunctionType) else attributes(value)
        return cls({name: each for name, each in named.items() if name[:2] != "__"}, members)

    def changes(self, part: int, value: object) -> Iterator[_Change]:
        now = _Snapshot.of(value, is_open=self.digest is None)
        if now.digest != self.digest:
            if isinstance(value, Tensor | np.ndarray):
                yield _Change(
                    part,
                    "values",
                    value=value.detach() if isinstance(value, Tensor) else value.view(),
                )
            else:
                yield _Change(part, "state", value=_StateOf(value))
        if list(map(id, now.members)) != list(map(id, self.members)):
            yield _Change(part, "contents", value=now.members)
        for name, each in now.named.items():
            if name not in self.named or self.named[name] is not each:
                yield _Change(part, "set", name, each)
        yield from (_Change(part, "delete", name) for name in self.named.keys() - now.named.keys())


@attrs.frozen
class _StateOf:
    """Arrives as a list of what ``__setstate__`` takes, such as a random generator's state."""

    #: Any: it has that method, or pickling fails.
    owner: Any

    def __reduce__(self) -> tuple[type, tuple[list[object]]]:
        state = self.owner.__reduce_ex__(2)[2]
        if state is None or not hasattr(self.owner, "__setstate__"):
            raise TypeError("its state cannot be set")
        return list, ([state],)


class _Parts:
    """The caller's own objects, by the worker's numbers."""

    def __init__(self, roots: tuple[object, ...], links: Sequence[_Link]) -> None:
        self._roots, self._links = roots, links
        self._referents: dict[int | None, dict[Step, object]] = {None: dict(referents(roots))}

    def get(self, number: int) -> object:
        """``None`` for a part that only the worker's copy has."""
        found: object = None
        for link in self._path(number):
            if link.holder not in self._referents:
                self._referents[link.holder] = dict(referents(found))
            found = self._referents[link.holder].get(link.step)
        return found

    def describe(self, change: _Change) -> Lost:
        first, *rest = self._path(change.part)
        root = int(first.step.key)
        name = type(self._roots[root]).__name__
        for link in rest:
            if link.holder is not None and (holder := self.get(link.holder)) is not None:
                name = extended(name, holder, link.step)
        if change.name and isinstance(self.get(change.part), FunctionType):
            return Lost(root, change.name)
        return Lost(root, f"{name}.{change.name}" if change.name else name)

    def _path(self, number: int) -> list[_Link]:
        path = [self._links[number]]
        while (holder := path[-1].holder) is not None:
            path.append(self._links[holder])
        return path[::-1]


# Any: the target is of the kind that the change was found on.
def _apply(change: _Change, target: Any) -> None:
    name, value = change.name, change.value
    if change.kind == "contents":
        target.clear()
        if isinstance(target, dict):
            for key, each in zip(value, value[len(value) // 2 :], strict=False):
                target[key] = each
        else:
            (target.update if isinstance(target, set) else target.extend)(value)
    elif change.kind == "state":
        target.__setstate__(*value)
    elif change.kind == "values":
        _overwrite(target, value)
    elif isinstance(target, FunctionType):
        cells = dict(zip(target.__code__.co_freevars, target.__closure__ or (), strict=True))
        if name in cells:
            cells[name].cell_contents = value
        else:
            target.__globals__[name] = value
    elif change.kind == "set":
        (setattr if isinstance(target, type) else object.__setattr__)(target, name, value)
    elif name in attributes(target):
        (delattr if isinstance(target, type) else object.__delattr__)(target, name)


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = value
    elif (target.shape, target.dtype) == (value.shape, value.dtype):
        target.detach().copy_(value)
    else:
        target.data = value.to(target.device)


def _model_parts(number: int, value: object) -> Iterable[tuple[Step, object]]:
    if isinstance(value, nn.Module):
        return [pair for pair in referents(value) if pair[0].key in _MODEL_PARTS]
    return referents(value) if isinstance(value, dict) else ()


def _is_watched(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_own(value.__globals__.get("__name__", ""))
    if isinstance(value, type):
        return is_own(value.__module__)
    return not isinstance(value, _UNWATCHED) and not type(value).__module__.startswith("torchbay.")


def _is_open(value: object) -> bool:
    """Whether its attributes and members are all of its state."""
    if isinstance(value, Tensor | np.ndarray):
        return False
    kind = type(value)
    return (
        isinstance(value, (*_OPEN, type, FunctionType))
        or is_own(kind.__module__)
        or all(
            getattr(kind, name, None) is getattr(object, name, None)
            for name in ("__reduce_ex__", "__reduce__", "__getstate__")
        )
    )
