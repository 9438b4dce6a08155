"""Noticing what a worker does to its copies of the caller's objects.

The worker notes all that the objects refer to, and how each part is reached. Afterwards it sends
the parts that differ.
"""

from __future__ import annotations

import collections
import functools
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from torchbay.errors import MisconfigurationException
from torchbay.launch.pickling import Packer, digest, pack
from torchbay.launch.references import ATOMS, Step, attributes, referents, variables
from torchbay.launch.replay import Change, Changes, Link
from torchbay.launch.sources import is_own

__all__ = ["Changes", "Watch"]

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
_UNWATCHED = (ModuleType, logging.Logger, RemovableHandle, Dataset, DataLoader)
_MOST_OBSERVED_ELEMENTS = 2**16
_MODEL_PARTS = ("_modules", "_parameters", "_buffers")
# What torch and the strategies look after. The last two are a recurrent layer's.
_MODEL_INTERNALS = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


class Watch:
    """In the worker. Of `fixed`, a model, only the layers' other attributes are watched.

    What only `observed` leads to is reported as lost, because one rank's share would be wrong.
    """

    def __init__(
        self, roots: Sequence[object], fixed: nn.Module, observed: Sequence[object] = ()
    ) -> None:
        self._values: list[object] = []
        self._links: list[Link] = []
        self._numbers: dict[int, int] = {}
        self._before: dict[int, _Snapshot] = {}
        starts = [(Link(None, Step("item", at)), each) for at, each in enumerate(roots)]
        self._walk([pair for pair in starts if pair[1] is fixed], _model_parts)
        self._layers = {
            number: _layer_attributes(each)
            for number, each in enumerate(self._values)
            if isinstance(each, nn.Module)
        }
        for number, found in self._layers.items():
            starts += ((Link(number, Step("attribute", name)), found[name]) for name in found)
        self._walk(starts, self._watch)
        self._first_observed = len(self._values)
        model = {*map(id, (*fixed.modules(), *fixed.parameters(), *fixed.buffers()))}
        self._walk(
            [(Link(None, Step("item", at)), each) for at, each in enumerate(observed, len(roots))],
            lambda number, value: () if id(value) in model else self._observe(number, value),
        )

    def _walk(
        self,
        starts: Iterable[tuple[Link, object]],
        visit: Callable[[int, object], Iterable[tuple[Step, object]]],
    ) -> None:
        queue = collections.deque(starts)
        while queue:
            link, value = queue.popleft()
            if type(value) not in ATOMS and id(value) not in self._numbers:
                number = self._numbers[id(value)] = len(self._values)
                self._values.append(value)
                self._links.append(link)
                queue.extend((Link(number, step), each) for step, each in visit(number, value))

    def _watch(self, number: int, value: object) -> Iterable[tuple[Step, object]]:
        is_root = self._links[number].holder is None
        if is_root or _is_watched(value):
            is_open = is_root or _is_open(value)
            self._before[number] = _Snapshot.of(value, is_open=is_open)
            if is_open:
                return referents(value)
        return ()

    def _observe(self, number: int, value: object) -> Iterable[tuple[Step, object]]:
        """Not a library's objects, which keep caches, nor data, which is slow to compare."""
        if isinstance(value, Tensor | np.ndarray):
            is_wanted = math.prod(value.shape) <= _MOST_OBSERVED_ELEMENTS
        else:
            is_wanted = isinstance(value, (*_OPEN, FunctionType)) or is_own(type(value).__module__)
        if not (is_wanted and _is_watched(value)):
            return ()
        return [pair for pair in self._watch(number, value) if pair[0].key not in _MODEL_INTERNALS]

    def changes(self) -> Changes:
        every = [
            change
            for number, before in self._before.items()
            for change in before.changes(number, self._values[number])
        ]
        found = [each for each in every if each.part < self._first_observed]
        lost = [
            attrs.evolve(each, value=None)
            for each in every
            if each.part >= self._first_observed and each.name not in _MODEL_INTERNALS
        ]
        for number, known in self._layers.items():
            found += (
                Change(number, "set", name, each)
                for name, each in vars(self._values[number]).items()
                # Strategies add attributes of their own, but no tensors.
                if (known[name] is not each if name in known else type(each) is Tensor)
            )
        try:
            return Changes(self._links, pack("A change", found, keys=self._numbers), lost)
        except MisconfigurationException:
            fits = [self._pickles(each) for each in found]
        sent = [each for each, fit in zip(found, fits, strict=True) if fit]
        lost += [
            attrs.evolve(each, value=None) for each, fit in zip(found, fits, strict=True) if not fit
        ]
        return Changes(self._links, pack("A change", sent, keys=self._numbers), lost)

    def _pickles(self, change: Change) -> bool:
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
            if isinstance(value, Tensor) and not value.is_meta:
                value = value.detach().cpu()
            return cls({}, [], digest(value))
        members = list(value) if isinstance(value, _COLLECTIONS) else []
        members += value.values() if isinstance(value, dict) else ()
        named = variables(value) if isinstance(value, FunctionType) else attributes(value)
        return cls({name: each for name, each in named.items() if name[:2] != "__"}, members)

    def changes(self, part: int, value: object) -> Iterator[Change]:
        now = _Snapshot.of(value, is_open=self.digest is None)
        if now.digest != self.digest:
            if isinstance(value, Tensor | np.ndarray):
                yield Change(
                    part,
                    "values",
                    value=value.detach() if isinstance(value, Tensor) else value.view(),
                )
            else:
                yield Change(part, "state", value=_StateOf(value))
        if list(map(id, now.members)) != list(map(id, self.members)):
            yield Change(part, "contents", value=now.members)
        for name, each in now.named.items():
            if name not in self.named or self.named[name] is not each:
                yield Change(part, "set", name, each)
        yield from (Change(part, "delete", name) for name in self.named.keys() - now.named.keys())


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


def _model_parts(number: int, value: object) -> Iterable[tuple[Step, object]]:
    if isinstance(value, nn.Module):
        return [pair for pair in referents(value) if pair[0].key in _MODEL_PARTS]
    return referents(value) if isinstance(value, dict) else ()


def _layer_attributes(layer: nn.Module) -> dict[str, object]:
    """Of a library's layer, only those that may be a tensor: the rest can lead into a compiler."""
    takes_all = is_own(type(layer).__module__)
    return {
        name: each
        for name, each in vars(layer).items()
        if name not in _MODEL_INTERNALS and (takes_all or each is None or isinstance(each, Tensor))
    }


def _is_watched(value: object) -> bool:
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__", "")
        # A closure arrives without its module.
        return is_own(name) or (bool(name) and name not in sys.modules)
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
