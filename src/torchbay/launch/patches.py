"""What the script has changed in installed libraries. Plain values are sent; the rest warns."""

from __future__ import annotations

import ast
import contextlib
import importlib
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator
from types import FunctionType

import attrs

from torchbay.launch.left_behind import warn_of_left_behind
from torchbay.launch.module_state import Variable
from torchbay.launch.pickling import digest
from torchbay.launch.references import ATOMS
from torchbay.launch.sources import is_own, namespace

# Their hooks show errors and warnings, which the caller still does for its workers.
_REPORTERS = ("sys", "threading", "warnings")


@attrs.frozen
class Patches:
    values: dict[Variable, object] = attrs.field(factory=dict)
    #: For all that is no plain value.
    digests: dict[Variable, bytes] = attrs.field(factory=dict)
    #: The user's modules that define these. Importing one may patch the same again.
    modules: list[str] = attrs.field(factory=list)

    @classmethod
    def current(cls, modules: Collection[str]) -> Patches:
        """Those that the script has made, and those that hold code from `modules`."""
        found = dict([*_holding_code_of({"__main__", *modules}), *_assigned_by_script()])
        values = {each: value for each, value in found.items() if type(value) in ATOMS}
        digests = {each: digest(each.get()) for each in found if each not in values}
        homes = set(map(_home, found.values()))
        return cls(values, digests, [each for each in modules if each in homes])

    def apply(self) -> None:
        """In the worker, once it has imported `modules` and what its task needs."""
        for variable, value in self.values.items():
            importlib.import_module(variable.module)
            variable.set(value)
        missing = [each for each, wanted in self.digests.items() if _digest_here(each) != wanted]
        warn_of_left_behind([f"the script's patch of {each}" for each in missing])


def _digest_here(variable: Variable) -> bytes | None:
    try:
        importlib.import_module(variable.module)
        return digest(variable.get())
    except (ImportError, AttributeError):
        return None


def _is_library(name: str) -> bool:
    variables = namespace(sys.modules.get(name))
    is_imported = variables.get("__name__") == name and variables.get("__spec__") is not None
    return is_imported and name not in _REPORTERS and not is_own(name)


def _holding_code_of(own: set[str]) -> Iterator[tuple[Variable, object]]:
    """The places in libraries, and in their classes, that hold a function or class from `own`."""
    for name in filter(_is_library, list(sys.modules)):
        variables = namespace(sys.modules[name])
        holders: list[tuple[tuple[str, ...], dict[str, object]]] = [((), variables.copy())]
        for key, value in holders[0][1].items():
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                holders.append(((key,), dict(vars(value))))
        for path, members in holders:
            for key, value in members.items():
                if _home(value) in own and key != "_":
                    yield Variable(name, path, key), value


def _home(value: object) -> str | None:
    if type(value) is FunctionType:  # Not `__module__`, which a decorator copies.
        return value.__globals__.get("__name__")
    home = vars(value).get("__module__") if issubclass(type(value), type) else None
    return home if isinstance(home, str) else None


def _assigned_by_script() -> Iterator[tuple[Variable, object]]:
    """The targets of lines such as ``ImageFile.LOAD_TRUNCATED_IMAGES = True``, as they are now."""
    script = namespace(sys.modules.get("__main__"))
    # IPython keeps its cells in `_ih`.
    cells = script.get("_ih") or ["".join(linecache.getlines(script.get("__file__") or ""))]
    for root, *path, name in (target for cell in cells for target in _targets(cell)):
        holder: object = script.get(root, sys.modules.get(root))
        for step in path:
            holder = _members(holder).get(step)
        if isinstance(holder, type):
            variable = Variable(holder.__module__, tuple(holder.__qualname__.split(".")), name)
        else:
            variable = Variable(namespace(holder).get("__name__", ""), (), name)
        # A property, as torch's switches are, is not among the members.
        if name in _members(holder) and _is_library(variable.module):
            with contextlib.suppress(AttributeError):  # The class is local to a function.
                yield variable, variable.get()


def _members(holder: object) -> dict[str, object]:
    return dict(vars(holder)) if issubclass(type(holder), type) else namespace(holder)


def _targets(source: str) -> list[list[str]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Running it has shown them.
            nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # A cell that failed, or a file that is no source.
        return []
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return [ast.unparse(each).split(".") for each in stores]
