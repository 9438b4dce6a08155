"""What an object refers to, under the names that its author would use."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Literal

import attrs

from torchbay.core.messages import short_repr
from torchbay.launch.sources import is_own

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_SEARCH_LIMIT = 300_000
_LONGEST_NAME = 200


@attrs.frozen
class Step:
    """From an object to one that it refers to. It means the same in another process."""

    kind: Literal["attribute", "variable", "item", "class"]
    #: A name, or an item's position.
    key: str | int


def variables(function: FunctionType) -> dict[str, object]:
    """The values that a function takes from around it."""
    known = function.__globals__
    found = {name: known[name] for name in _global_names(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def attributes(value: object) -> dict[str, object]:
    if isinstance(value, type):
        return dict(vars(value))
    found: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(value)
    return found


def referents(value: object) -> Iterator[tuple[Step, object]]:
    """It does not enter modules, or the classes of libraries."""
    if isinstance(value, ModuleType) or (isinstance(value, type) and not is_own(value.__module__)):
        return
    if isinstance(value, FunctionType):
        yield from ((Step("variable", name), each) for name, each in variables(value).items())
        yield Step("attribute", "__defaults__"), value.__defaults__
        return
    if isinstance(value, MethodType | functools.partial):
        is_method = isinstance(value, MethodType)
        for name in ("__func__", "__self__") if is_method else ("func", "args", "keywords"):
            yield Step("attribute", name), getattr(value, name)
        return
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.values() if isinstance(value, dict) else value
        for position, each in enumerate(items):
            if type(each) not in ATOMS:
                yield Step("item", position), each
    yield from ((Step("attribute", name), each) for name, each in attributes(value).items())
    if not isinstance(value, type):
        for position, kind in enumerate(type(value).__mro__[:-1]):
            if is_own(kind.__module__):
                yield Step("class", position), kind


def extended(name: str, holder: object, step: Step) -> str:
    """The name of what `step` leads to, given the name of its holder."""
    if step.kind == "variable":
        return str(step.key)
    if step.kind == "class":
        return type(holder).__mro__[int(step.key)].__name__
    if step.kind == "attribute":
        return f"{name}.{step.key}"[-_LONGEST_NAME:]
    key = list(holder)[int(step.key)] if isinstance(holder, dict) else step.key
    return f"{name}[{short_repr(key)}]"[-_LONGEST_NAME:]


def name_within(root: object, target: object) -> str | None:
    """Such as "`log.file`, which step uses", or ``None`` if it is not found soon."""
    came_from: dict[int, tuple[object, Step] | None] = {id(root): None}
    queue = collections.deque([root])
    while queue and id(target) not in came_from and len(came_from) < _SEARCH_LIMIT:
        holder = queue.popleft()
        for step, each in referents(holder):
            if type(each) not in ATOMS and id(each) not in came_from:
                came_from[id(each)] = holder, step
                queue.append(each)
    path, at = [], target
    while link := came_from.get(id(at)):
        path.append(link)
        at = link[0]
    name, where = "", ""
    for holder, step in reversed(path):
        owner = getattr(holder, "__module__", None) or ""
        if owner.partition(".")[0] == "torchbay":  # Our own names would mean nothing to the user.
            name, where = str(step.key).lstrip("_"), ""
            continue
        name = extended(name, holder, step)
        if isinstance(holder, FunctionType) and step.kind == "variable":
            where = f", which {holder.__qualname__} uses"
    return f"`{name.lstrip('.')}`{where}" if name else None


def _global_names(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in inner for name in _global_names(each)]
