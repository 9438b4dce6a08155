"""Values that the script changed in its own modules, which a worker imports afresh.

Having imported some, a worker sends a digest of each of their variables. The caller answers with
the values that differ, so only the modules that are really used are sent.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import BinaryIO, TypeAlias

import attrs

from torchbay.core.messages import first_names, qualified_name
from torchbay.launch.fingerprints import fingerprint
from torchbay.launch.pickling import Packer, Payload, can_pickle, pack
from torchbay.launch.references import ATOMS
from torchbay.launch.refusals import NotSentError, not_sent
from torchbay.launch.sources import is_edited, is_own, namespace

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


Digests: TypeAlias = Mapping[Variable, str | None]
#: What new processes make of some modules: as the script's did, as rank 0, and as rank 0 again.
Probe: TypeAlias = Callable[[tuple[str, ...]], Sequence[Digests]]


@attrs.frozen
class Question:
    modules: tuple[str, ...]
    digests: Digests
    #: Whether importing the modules looked at ``RANK`` or its like.
    has_read_rank: bool = False


@attrs.frozen
class Answer:
    #: Holds the variables to set.
    payload: Payload
    #: The variables that each rank computes for itself.
    kept: set[Variable]
    #: Those that the worker has already. The payload refers to them, and so copies no sentinel.
    alike: Sequence[Variable]


def digests_of(modules: Iterable[str], without: Iterable[Variable] = ()) -> Digests:
    skipped = set(without)
    found = variables_of(modules).items()
    return {each: fingerprint(value) for each, value in found if each not in skipped}


def variables_of(modules: Iterable[str]) -> dict[Variable, object]:
    found: dict[Variable, object] = {}
    for module in modules:
        found.update(_members(module))
        for path, function in _functions(module):
            for defaults in ("__defaults__", "__kwdefaults__"):
                found[Variable(module, path, defaults)] = getattr(function, defaults)
    return found


def _members(module: str) -> Iterator[tuple[Variable, object]]:
    """Those of the module, and of the classes, functions and enum members that it defines."""
    opened: set[int] = set()

    def inside(path: tuple[str, ...], holder: object) -> Iterator[tuple[Variable, object]]:
        is_enum = issubclass(type(holder), enum.EnumMeta | enum.Enum)
        for name, value in list((vars(holder) if path else namespace(holder)).items()):
            is_special = name.startswith(("__", "_abc_")) or (is_enum and name.startswith("_"))
            is_method = bool(path) and type(value) is FunctionType and name != "__wrapped__"
            is_submodule = namespace(value).get("__name__") == f"{module}.{name}"
            if not name.isidentifier() or is_submodule or (is_special and not is_method):
                continue
            if not (is_enum and (is_special or type(value) is holder)):
                yield Variable(module, path, name), value
            is_holder = issubclass(type(value), type | FunctionType | enum.Enum)
            if is_holder and value.__module__ == module and id(value) not in opened:
                opened.add(id(value))
                yield from inside((*path, name), value)

    return inside((), sys.modules.get(module))


def _functions(module: str) -> Iterator[tuple[tuple[str, ...], FunctionType]]:
    """The module's own, also as methods, under decorators, and as a dataclass writes them."""
    for variable, member in _members(module):
        path, value = (*variable.holder, variable.name), member
        if variable.holder and isinstance(value, classmethod | staticmethod):
            path += ("__func__",) * isinstance(value, classmethod)
            value = value.__func__
        while type(value) is FunctionType and len(path) < _DEEPEST:
            if value.__globals__.get("__name__") == module:
                yield path, value
            path, value = (*path, "__wrapped__"), vars(value).get("__wrapped__")


def shared_with(packer: Packer, modules: Sequence[str]) -> dict[Variable, object]:
    """The objects that are both part of the run and variables of its modules.

    In a worker each must still be one object, or a change made through one name would be lost.
    """
    found = [pair for module in modules for pair in _members(module) if _has_identity(pair[1])]
    sent = packer.ids() if found else set()
    shared = {variable: value for variable, value in found if id(value) in sent}
    named = _library_objects_by_name(shared)
    return {each: value for each, value in named.items() if not isinstance(value, _Imported)}


def _has_identity(value: object) -> bool:
    """Whether a copy could be told from it. Code goes by its name, and so is never copied."""
    kind = type(value)
    is_code = issubclass(kind, type | FunctionType | ModuleType)
    return not is_code and kind not in ATOMS and kind not in (tuple, frozenset)


class Answers:
    """The caller's side. Its workers get the same answer to the same question."""

    def __init__(
        self, arena: BinaryIO, shared: Mapping[Variable, object], probe: Probe | None = None
    ) -> None:
        self._arena, self._shared, self._probe = arena, shared, probe and functools.cache(probe)
        self._keys = {id(value): key for key, value in enumerate(shared.values())}
        #: By module: each variable's value and digest, as they were when it was noted.
        self._noted: dict[str, dict[Variable, tuple[object, str | None]]] = {}
        self._payloads: dict[object, Payload] = {}
        #: Whether this process has started to run rank 0, which may change its modules.
        self.is_running = False

    def note(self, module: str) -> dict[Variable, tuple[object, str | None]]:
        """Remember the module as it is now, for a worker that imports it later."""
        if module not in self._noted:
            found = variables_of([module])
            self._noted[module] = {k: (v, fingerprint(v, self._keys)) for k, v in found.items()}
        return self._noted[module]

    def to(self, question: Question) -> Answer:
        for module in question.modules:
            if is_edited(module, (function for _, function in _functions(module))):
                raise not_sent(
                    f"The file of the module {module} was edited after the script imported it, "
                    "so the other ranks would run other code than this process",
                    "Reload the module",
                )
        noted = {k: v for module in question.modules for k, v in self.note(module).items()}
        kept = self._per_rank(question, {each: value for each, (value, _) in noted.items()})
        changed = {
            each: value
            for each, (value, digest) in noted.items()
            if each not in self._shared and each not in kept
            if digest is None or digest != question.digests.get(each)
        }
        _require_same_enums(changed)
        alike = {
            each: value
            for each, (value, _) in noted.items()
            if each in question.digests and each not in changed and _has_identity(value)
        }
        if (key := (tuple(changed), tuple(alike))) not in self._payloads:
            keys = {id(value): key for key, value in enumerate(alike.values(), len(self._shared))}
            payload = self._pack(_library_objects_by_name(changed), keys | self._keys)
            for each, value in changed.items() if self.is_running else ():
                if fingerprint(value, self._keys) != noted[each][1]:
                    raise not_sent(
                        f"A rank imported {each.module} during the run, when rank 0 had already "
                        f"changed {each}, so the value that the script gave it is gone",
                        "Set such values inside the worker",
                    )
            self._payloads[key] = payload
        return Answer(self._payloads[key], kept, list(alike))

    def _per_rank(self, question: Question, values: Mapping[Variable, object]) -> set[Variable]:
        """The variables that depend on the rank or on the number of ranks."""
        if not (question.has_read_rank and self._probe):
            return set()
        alone, main, again = self._probe(question.modules)
        found = {
            each
            for each in values
            if main.get(each) == again.get(each)  # Not a random number, or the time.
            if not main.get(each) == alone.get(each) == question.digests.get(each)
        }
        if wrong := [str(each) for each in found if fingerprint(values[each]) != main.get(each)]:
            raise not_sent(
                f"{first_names(sorted(wrong))} depends on RANK or WORLD_SIZE, and this process "
                "does not have rank 0's value: it imported the module before those were set, or "
                "changed the value afterwards",
                "Use worker.rank and worker.world_size instead",
            )
        return found

    def _pack(self, changed: dict[Variable, object], keys: Mapping[int, int]) -> Payload:
        try:
            return pack("The modules' variables", changed, self._arena, keys)
        except NotSentError as error:
            stuck = [str(each) for each in changed if not can_pickle(changed[each], keys)]
            raise not_sent(
                f"The script changed {first_names(stuck, most=10)}, which cannot be pickled, so "
                "the other ranks would have the value of a fresh import",
                "Set such values inside the worker",
            ) from error


def _require_same_enums(changed: Mapping[Variable, object]) -> None:
    """A class is sent by its name, which would give the worker its own members back."""
    for each, value in changed.items():
        if isinstance(value, enum.EnumMeta) and str(each) == qualified_name(value):
            raise not_sent(
                f"The members of {each} come out differently in each process, as they do when "
                "they are made from a set",
                "Sort them",
            )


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
