"""Values that the script changed in its own modules, which a worker imports afresh.

Having imported some, a worker sends a digest of each of their variables. The caller answers with
the values that differ, so only the modules that are really used are sent.
"""

from __future__ import annotations

import enum
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import BinaryIO, TypeAlias

import attrs
import psutil

from torchbay.core.messages import first_names, qualified_name
from torchbay.launch.fingerprints import fingerprint
from torchbay.launch.pickling import Keys, Packer, Payload, can_pickle, pack
from torchbay.launch.references import ATOMS
from torchbay.launch.refusals import NotSentError, not_sent
from torchbay.launch.sources import Variable, in_libraries, namespace, own_sources

_DEEPEST = 20

Digests: TypeAlias = Mapping[Variable, str | None]
#: What new processes make of some modules: as the script's did, as rank 0, and as rank 0 again.
Probe: TypeAlias = Callable[[tuple[str, ...]], Sequence[Digests]]


@attrs.frozen
class Question:
    modules: Sequence[str]
    digests: Digests
    #: Whether importing the modules looked at ``RANK`` or its like.
    has_read_rank: bool = False

    @classmethod
    def about(cls, modules: Sequence[str], without: Container[Variable] = ()) -> Question:
        found = (pair for module in modules for pair in _variables(module))
        return cls(modules, {k: fingerprint(value) for k, value in found if k not in without})


@attrs.frozen
class Answer:
    #: Holds the variables that the worker has to set.
    payload: Payload
    #: Those that each rank computes for itself.
    kept: set[Variable]


def shared_with(packer: Packer, modules: Iterable[str]) -> dict[Variable, object]:
    """The objects that are both part of the run and variables of its modules.

    In a worker each must still be one object, or a change made through one name would be lost.
    """
    found = [pair for module in modules for pair in _members(module) if _has_identity(pair[1])]
    sent = packer.ids() if found else set()
    shared = {variable: value for variable, value in found if id(value) in sent}
    named = in_libraries(shared.values())
    return {variable: value for variable, value in shared.items() if id(value) not in named}


class Answers:
    """The caller's side. Its workers get the same answer to the same question."""

    def __init__(self, arena: BinaryIO, shared: Mapping[Variable, object]) -> None:
        self._arena, self._shared = arena, shared
        self._keys = {id(value): variable for variable, value in shared.items()}
        #: By module: each variable's value and digest, as they were when it was noted.
        self._noted: dict[str, dict[Variable, tuple[object, str | None]]] = {}
        self._payloads: dict[object, Payload] = {}
        #: Whether this process has started to run rank 0, which may change its modules.
        self.is_running = False
        self._probe: Probe | None = None

    def use(self, probe: Probe) -> None:
        self._probe = functools.cache(probe)

    def note_all(self) -> None:
        """Remember the modules as they are now, for a worker that imports one during the run."""
        for module in own_sources():
            self._note(module)

    def to(self, question: Question) -> Answer | NotSentError:
        try:
            kept = self._per_rank(question)
            return Answer(self._changes(question, kept), kept)
        except NotSentError as refusal:
            return refusal

    def _note(self, module: str) -> dict[Variable, tuple[object, str | None]]:
        if module not in self._noted:
            found = ((k, value) for k, value in _variables(module) if k not in self._shared)
            self._noted[module] = {k: (value, fingerprint(value, self._keys)) for k, value in found}
        return self._noted[module]

    def _per_rank(self, question: Question) -> set[Variable]:
        """The variables that depend on the rank or on the number of ranks."""
        if not (question.has_read_rank and self._probe):
            return set()
        alone, main, again = self._probe(tuple(question.modules))
        noted = {k: v for module in question.modules for k, (v, _) in self._note(module).items()}
        values = noted | {k: v for k, v in self._shared.items() if k.module in question.modules}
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

    def _changes(self, question: Question, kept: Container[Variable]) -> Payload:
        changed, alike, digests = {}, {}, {}
        for module in question.modules:
            _require_same_code(module)
            for variable, (value, digest) in self._note(module).items():
                if variable not in kept and (
                    digest is None or digest != question.digests.get(variable)
                ):
                    changed[variable], digests[variable] = value, digest
                elif _has_identity(value):  # Such as a lock, or a sentinel: it must not be copied.
                    alike[id(value)] = variable
        if (key := (tuple(changed), tuple(alike))) not in self._payloads:
            # After ``from library import registry``, a module must keep the worker's own.
            named = in_libraries(filter(_has_identity, changed.values()))
            payload = self._pack(changed, alike | named | self._keys)
            for variable, value in changed.items():
                # A class is sent by its name, which would give the worker its own members back.
                if isinstance(value, enum.EnumMeta) and str(variable) == qualified_name(value):
                    raise not_sent(
                        f"The members of {variable} come out differently in each process, as "
                        "they do when they are made from a set",
                        "Sort them",
                    )
                if self.is_running and fingerprint(value, self._keys) != digests[variable]:
                    raise not_sent(
                        f"A rank imported {variable.module} during the run, when rank 0 had "
                        f"already changed {variable}, so the value that the script gave it is gone",
                        "Set such values inside the worker",
                    )
            self._payloads[key] = payload
        return self._payloads[key]

    def _pack(self, changed: dict[Variable, object], keys: Keys) -> Payload:
        try:
            return pack("The modules' variables", changed, self._arena, keys)
        except NotSentError as error:
            stuck = [str(each) for each in changed if not can_pickle(changed[each], keys)]
            raise not_sent(
                f"The script changed {first_names(stuck, most=10)}, which cannot be pickled, so "
                "the other ranks would have the value of a fresh import",
                "Set such values inside the worker",
            ) from error


def _variables(module: str) -> Iterator[tuple[Variable, object]]:
    yield from _members(module)
    for path, function in _functions(module):
        for defaults in ("__defaults__", "__kwdefaults__"):
            yield Variable(module, (*path, defaults)), getattr(function, defaults)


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
                yield Variable(module, (*path, name)), value
            is_holder = issubclass(type(value), type | FunctionType | enum.Enum)
            if is_holder and value.__module__ == module and id(value) not in opened:
                opened.add(id(value))
                yield from inside((*path, name), value)

    return inside((), sys.modules.get(module))


def _functions(module: str) -> Iterator[tuple[tuple[str, ...], FunctionType]]:
    """The module's own, also as methods, under decorators, and as a dataclass writes them."""
    for variable, member in _members(module):
        path, value = variable.path, member
        if len(path) > 1 and isinstance(value, classmethod | staticmethod):
            path += ("__func__",) * isinstance(value, classmethod)
            value = value.__func__
        while type(value) is FunctionType and len(path) < _DEEPEST:
            if value.__globals__.get("__name__") == module:
                yield path, value
            path, value = (*path, "__wrapped__"), vars(value).get("__wrapped__")


def _has_identity(value: object) -> bool:
    """Whether a copy could be told from it. Code goes by its name, and so is never copied."""
    kind = type(value)
    is_code = issubclass(kind, type | FunctionType | ModuleType)
    return not is_code and kind not in ATOMS and kind not in (tuple, frozenset)


def _require_same_code(module: str) -> None:
    """The code that an import gives now must still have the module's functions."""
    loader = namespace(sys.modules[module]).get("__loader__")
    # Any other loader, such as pytest's, may have rewritten the code.
    if type(loader) is not importlib.machinery.SourceFileLoader:
        return
    # So may a decorator. The process's start is rounded.
    if loader.path_stats(loader.path)["mtime"] < psutil.Process().create_time() - 1:
        return
    present = set(map(_instructions, _with_inner(loader.get_code(loader.name))))
    written = (function.__code__ for _, function in _functions(module))
    if any(
        _instructions(each) not in present for each in written if each.co_filename == loader.path
    ):
        raise not_sent(
            f"The file of the module {module} was edited after the script imported it, so the "
            "other ranks would run other code than this process",
            "Reload the module",
        )


def _with_inner(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for each in code.co_consts:
            yield from _with_inner(each)


def _instructions(code: CodeType) -> tuple[object, ...]:
    """What the code does, whichever lines it is on."""
    constants = (_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.co_code, code.co_names, *constants
