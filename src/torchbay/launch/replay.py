"""Repeating on the caller's objects what a worker did to its copies of them.

The caller reaches its own objects by the steps that the worker took, and changes them in place, so
a list that the script also holds is filled as it would be on one device.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any, Literal

import attrs
import numpy as np
from torch import nn

from torchbay.launch.pickling import Payload, load
from torchbay.launch.references import Step, attributes, extended, referents
from torchbay.launch.tensors import restore_devices


@attrs.frozen
class Link:
    """How a part is reached: from the part of that number, or from the sequence of roots."""

    holder: int | None
    step: Step


@attrs.frozen
class Change:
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
    links: list[Link]
    payload: Payload
    lost: list[Change]

    def apply(self, roots: Sequence[object]) -> list[Lost]:
        """In the caller."""
        parts = _Parts(tuple(roots), self.links)
        loaded = load(self.payload, look_up=parts.get)
        changes: list[Change] = loaded.values[0]
        weights = (p for each in roots if isinstance(each, nn.Module) for p in each.parameters())
        if (weight := next(weights, None)) is not None:  # Tensors stay beside the model.
            home = weight.device
            of_its_kind = [each for each in loaded.offloaded if each.origin.type == home.type]
            restore_devices(of_its_kind, home)
        targets = [parts.get(each.part) for each in changes]  # Before the steps lead elsewhere.
        missing = [each for each, target in zip(changes, targets, strict=True) if target is None]
        lost = [parts.describe(each) for each in (*self.lost, *missing)]
        for change, target in zip(changes, targets, strict=True):
            if target is not None:
                _apply(change, target)
        return lost


class _Parts:
    """The caller's own objects, by the worker's numbers."""

    def __init__(self, roots: tuple[object, ...], links: Sequence[Link]) -> None:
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

    def describe(self, change: Change) -> Lost:
        first, *rest = self._path(change.part)
        root = int(first.step.key)
        name = type(self._roots[root]).__name__
        for link in rest:
            if link.holder is not None and (holder := self.get(link.holder)) is not None:
                name = extended(name, holder, link.step)
        if change.name and isinstance(self.get(change.part), FunctionType):
            return Lost(root, change.name)
        return Lost(root, f"{name}.{change.name}" if change.name else name)

    def _path(self, number: int) -> list[Link]:
        path = [self._links[number]]
        while (holder := path[-1].holder) is not None:
            path.append(self._links[holder])
        return path[::-1]


# Any: the target is of the kind that the change was found on.
def _apply(change: Change, target: Any) -> None:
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
