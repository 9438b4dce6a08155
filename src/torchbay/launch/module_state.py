"""Values that the script changed in its own modules, which a worker imports afresh.

Having imported some, a worker sends a digest of each of their variables. The caller answers with
the values that differ, so the cost follows the modules that are really used.
"""

from __future__ import annotations

import ast
import enum
import functools
import importlib
import linecache
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import BinaryIO

import attrs

from torchbay.core.messages import first_names, warn
from torchbay.errors import MisconfigurationException
from torchbay.launch.pickling import USE_TORCHRUN, Packer, Payload, digest, pack
from torchbay.launch.references import ATOMS
from torchbay.launch.sources import is_edited, is_own, namespace

_PER_PROCESS = re.compile(r"""["'](LOCAL_)?(RANK|WORLD_SIZE)["']|\bgetpid\b""")
_DEEPEST = 20


@attrs.frozen
class Variable:
    module: str
    #: The attributes that lead to the class or function that has it, unless it is the module's.
    holder: tuple[str, ...]
    name: str

    def __str__(self) -> str:
        return ".".join((self.module, *self.holder, self.name))

    def get(self) -> object:
        return functools.reduce(getattr, (*self.holder, self.name), sys.modules[self.module])

    def set(self, value: object) -> None:
        setattr(functools.reduce(getattr, self.holder, sys.modules[self.module]), self.name, value)


@attrs.frozen
class Question:
    modules: Sequence[str]
    digests: Mapping[Variable, bytes]

    @classmethod
    def about(cls, modules: Sequence[str], shared: Mapping[Variable, object]) -> Question:
        found = (pair for module in modules for pair in variables_of(module))
        return cls(modules, {each: digest(value) for each, value in found if each not in shared})


def variables_of(module: str) -> Iterator[tuple[Variable, object]]:
    yield from _members(module)
    for path, function in _functions(module):
        for defaults in ("__defaults__", "__kwdefaults__"):
            yield Variable(module, path, defaults), getattr(function, defaults)


def _members(module: str) -> Iterator[tuple[Variable, object]]:
    """Those of the module, and of its classes."""
    for name, value in list(namespace(sys.modules.get(module)).items()):
        if not name.isidentifier() or name.startswith("__"):
            continue
        if namespace(value).get("__name__") != f"{module}.{name}":  # Not a package's submodule.
            yield Variable(module, (), name), value
        is_own_class = issubclass(type(value), type) and value.__module__ == module
        if is_own_class and not issubclass(value, enum.Enum):
            for member, each in vars(value).items():
                if not member.startswith(("__", "_abc_")) or isinstance(each, FunctionType):
                    yield Variable(module, (name,), member), each


def _functions(module: str) -> Iterator[tuple[tuple[str, ...], FunctionType]]:
    """Those written in the module's file, also as methods and under decorators."""
    variables = namespace(sys.modules.get(module))
    for variable, member in _members(module):
        path, value = (*variable.holder, variable.name), member
        if variable.holder and isinstance(value, classmethod | staticmethod):
            path += ("__func__",) * isinstance(value, classmethod)
            value = value.__func__
        while type(value) is FunctionType and len(path) < _DEEPEST:
            if value.__code__.co_filename == variables.get("__file__"):
                yield path, value
            path, value = (*path, "__wrapped__"), vars(value).get("__wrapped__")


def shared_with(packer: Packer, modules: Sequence[str]) -> dict[Variable, object]:
    """The objects that are both part of the run and variables of its modules.

    In a worker each must still be one object, or a change made through one name would be lost.
    """
    found = [pair for module in modules for pair in _members(module) if _has_identity(pair[1])]
    sent = packer.ids() if found else set()
    shared = {variable: value for variable, value in found if id(value) in sent}
    kept = {module: _per_process_names(module) for module in {each.module for each in shared}}
    return {
        variable: value
        for variable, value in _library_objects_by_name(shared).items()
        if variable.name not in kept[variable.module] and not isinstance(value, _Imported)
    }


def _has_identity(value: object) -> bool:
    """Whether a copy could be told from it. Code goes by its name, and so is never copied."""
    kind = type(value)
    is_code = issubclass(kind, type | FunctionType | ModuleType)
    return not is_code and kind not in ATOMS and kind not in (tuple, frozenset)


class Answers:
    """The caller's side. Its workers get the same answer to the same question."""

    def __init__(self, arena: BinaryIO, shared: Mapping[Variable, object]) -> None:
        self._arena, self._shared = arena, shared
        self._keys = {id(value): key for key, value in enumerate(shared.values())}
        self._digests: dict[Variable, bytes] = {}
        self._checked: set[str] = set()
        self._payloads: dict[tuple[Variable, ...], Payload] = {}

    def to(self, question: Question) -> Payload:
        changed: dict[Variable, object] = {}
        for module in question.modules:
            self._warn_if_edited(module)
            own = {
                variable: value
                for variable, value in variables_of(module)
                if variable not in self._shared
                and self._digest(variable, value) != question.digests.get(variable)
            }
            kept = _per_process_names(module) if own else set()
            changed |= {each: value for each, value in own.items() if each.name not in kept}
        if (key := tuple(changed)) not in self._payloads:
            self._payloads[key] = self._pack(_library_objects_by_name(changed))
        return self._payloads[key]

    def _warn_if_edited(self, module: str) -> None:
        if module not in self._checked and is_edited(module, (f for _, f in _functions(module))):
            warn(
                f"The file of the module {module} was edited after the script imported it, so the "
                "workers run the new code while this process runs the old code. Reload the "
                "module, or start the script again."
            )
        self._checked.add(module)

    def _digest(self, variable: Variable, value: object) -> bytes:
        if variable not in self._digests:
            self._digests[variable] = digest(value, self._keys)
        return self._digests[variable]

    def _pack(self, changed: dict[Variable, object]) -> Payload:
        try:
            return pack("The modules' variables", changed, self._arena, self._keys)
        except MisconfigurationException:
            stuck = [each for each, value in changed.items() if not self._pickles(value)]
        # A module's changes are sent all or not at all: a flag may say that its open file is ready.
        modules = {each.module for each in stuck}
        left = [str(each) for each in changed if each.module in modules]
        warn(
            f"The script changed {first_names(left, most=10)}, but the workers will have the "
            f"values of a fresh import, because {stuck[0]} cannot be pickled. Set such values "
            f"inside the worker, {USE_TORCHRUN}."
        )
        rest = {each: value for each, value in changed.items() if each.module not in modules}
        return pack("The modules' variables", rest, self._arena, self._keys)

    def _pickles(self, value: object) -> bool:
        try:
            Packer("It", self._arena, self._keys).add(value)
        except MisconfigurationException:
            return False
        return True


@attrs.frozen
class _Imported:
    """Arrives as that variable of the worker's own module."""

    module: str
    name: str

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        return _imported, (self.module, self.name)


def _imported(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _library_objects_by_name(changed: dict[Variable, object]) -> dict[Variable, object]:
    """After ``from os import environ``, a module must keep the worker's own."""
    wanted = {id(value) for value in changed.values() if _has_identity(value)}
    homes: dict[int, _Imported] = {}
    for module in list(sys.modules) if wanted else ():
        variables = namespace(sys.modules[module])
        if not is_own(module) and variables.get("__name__") == module:
            for name, value in variables.items():
                if id(value) in wanted and not name.startswith("_"):
                    homes.setdefault(id(value), _Imported(module, name))
    return {each: homes.get(id(value), value) for each, value in changed.items()}


def _per_process_names(module: str) -> set[str]:
    """The variables that a module computes from its process's rank or id, as it is imported."""
    source = "".join(linecache.getlines(namespace(sys.modules[module])["__file__"]))
    names: set[str] = set()
    for statement in ast.parse(source).body if _PER_PROCESS.search(source) else ():
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if _PER_PROCESS.search(ast.unparse(statement)):
                names.add(statement.name)
            continue
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            continue
        used = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
        if _PER_PROCESS.search(ast.unparse(statement)) or any(each.id in names for each in used):
            names |= {each.id for each in used if isinstance(each.ctx, ast.Store)}
    return names
