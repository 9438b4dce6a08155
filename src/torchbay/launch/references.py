"""What an object refers to, under the names that its author would use."""

import collections
import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

from torchbay.core.messages import short_repr
from torchbay.launch.sources import is_own

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_SEARCH_LIMIT = 300_000
_LONGEST_NAME = 200


def variables(function: FunctionType) -> dict[str, object]:
    """The values that a function takes from around it."""
    known = function.__globals__
    found = {name: known[name] for name in _global_names(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def home(value: object) -> str | None:
    """The module that defines it, if it is a function or a class."""
    if type(value) is staticmethod or type(value) is classmethod:
        return home(value.__func__)
    if type(value) is FunctionType:  # Not `__module__`, which a decorator copies.
        return value.__globals__.get("__name__")
    name = vars(value).get("__module__") if issubclass(type(value), type) else None
    return name if isinstance(name, str) else None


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


def _referents(value: object) -> Iterator[tuple[str, object]]:
    """Each with ``.name``, ``[key]`` or a variable's name. Modules and libraries are left out."""
    if isinstance(value, ModuleType) or (isinstance(value, type) and not is_own(value.__module__)):
        return
    if isinstance(value, FunctionType):
        yield from variables(value).items()
        yield ".__defaults__", value.__defaults__
        return
    if isinstance(value, MethodType | functools.partial):
        is_method = isinstance(value, MethodType)
        for name in ("__func__", "__self__") if is_method else ("func", "args", "keywords"):
            yield f".{name}", getattr(value, name)
        return
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (
            (f"[{short_repr(key)}]", each) for key, each in items if type(each) not in ATOMS
        )
    yield from ((f".{name}", each) for name, each in attributes(value).items())
    if not isinstance(value, type):
        yield from ((kind.__name__, kind) for kind in type(value).__mro__[:-1])


def name_within(root: object, target: object) -> str | None:
    """Such as "`log.file`, which step uses", or ``None`` if it is not found soon."""
    came_from: dict[int, tuple[object, str] | None] = {id(root): None}
    queue = collections.deque([root])
    while queue and id(target) not in came_from and len(came_from) < _SEARCH_LIMIT:
        holder = queue.popleft()
        for step, each in _referents(holder):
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
            name, where = step.lstrip("._"), ""
        elif step.startswith((".", "[")):
            name = (name + step)[-_LONGEST_NAME:]
        else:
            name = step
            where = f", which {holder.__qualname__} uses" if type(holder) is FunctionType else where
    return f"`{name.lstrip('.')}`{where}" if name else None


def _global_names(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in inner for name in _global_names(each)]
