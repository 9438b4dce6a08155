"""The script's own modules, as against installed ones, and how a worker imports them."""

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import attrs

from torchbay.launch.clusters import RANK_VARIABLES

_SCRIPT_NAMES = ("__main__", "__mp_main__")


@attrs.frozen
class Source:
    #: ``None`` for a package that is only a name.
    file: str | None
    #: A package's ``__path__``.
    folders: list[str] | None


@attrs.frozen
class Variable:
    """A place that has the same name in every process."""

    module: str
    #: The attributes that lead from the module to it.
    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join((self.module, *self.path))

    def get(self) -> object:
        module: object = sys.modules.get(self.module) or importlib.import_module(self.module)
        return functools.reduce(getattr, self.path, module)

    def set(self, value: object) -> None:
        setattr(Variable(self.module, self.path[:-1]).get(), self.path[-1], value)


# Any: a module's variables.
def namespace(module: object) -> dict[str, Any]:
    """As ``vars``, which would make a lazy module load."""
    is_module = issubclass(type(module), ModuleType)
    found: dict[str, Any] = object.__getattribute__(module, "__dict__") if is_module else {}
    return found


def is_own(name: str) -> bool:
    """Whether that module is the script, or one that is neither Python's nor installed."""
    file = namespace(sys.modules.get(name)).get("__file__")
    if name in _SCRIPT_NAMES:
        return True
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(_library_folders())
        and "-packages" + os.sep not in file
        and name.partition(".")[0] != "torchbay"
        and os.path.isabs(file)  # noqa: PTH117 - this runs for thousands of modules
    )


def is_library(name: str) -> bool:
    variables = namespace(sys.modules.get(name))
    is_imported = variables.get("__name__") == name and variables.get("__spec__") is not None
    return is_imported and not is_own(name)


def in_libraries(values: Iterable[object]) -> dict[int, Variable]:
    """By id, a library's public name for each of these objects that has one."""
    wanted, found = set(map(id, values)), {}
    # The shortest name is written last.
    for module in sorted(filter(is_library, list(sys.modules) if wanted else ()), key=len)[::-1]:
        for name, value in namespace(sys.modules[module]).copy().items():
            if id(value) in wanted and (
                name == value.__name__ if isinstance(value, type) else not name.startswith("_")
            ):
                found[id(value)] = Variable(module, (name,))
    return found


def cannot_be_imported(name: str) -> bool:
    """Whether the module has no file, or importing it would start this very run again."""
    variables = namespace(sys.modules.get(name))
    if name in _SCRIPT_NAMES or variables.get("__name__") != name:
        return False
    if getattr(variables.get("__spec__"), "_initializing", False):
        return is_own(name)
    if "__file__" in variables or "__path__" in variables:
        return False
    top = namespace(sys.modules.get(name.partition(".")[0]))
    if top.get("__file__") or getattr(top.get("__spec__"), "origin", None):
        return False  # An extension made it, or it is built in.
    # pytest makes such modules to stand for the packages above a test.
    return not any(each.startswith(f"{name}.") for each in list(sys.modules))


def own_sources() -> dict[str, Source]:
    """Where the script's modules came from, which their names alone may not tell."""
    sources = {}
    for name in list(sys.modules):
        if name in _SCRIPT_NAMES or not is_own(name) or cannot_be_imported(name):
            continue
        variables = namespace(sys.modules[name])
        if variables.get("__name__") != name:
            continue
        sources[name] = Source(variables["__file__"], _folders(variables))
        while name := name.rpartition(".")[0]:
            parent = namespace(sys.modules.get(name))
            if not parent.get("__file__"):
                sources[name] = Source(None, _folders(parent) or [])
    return sources


class Finder:
    """Imports the script's modules from the same files.

    :param on_import: Is told their names, and whether one of them has read ``RANK`` or its like.
    """

    def __init__(self, on_import: Callable[[Sequence[str], bool], None]) -> None:
        self.sources: Mapping[str, Source] = {}
        #: The module that provides the device. Its package, and all that it imports, look after
        #: their own state, so `on_import` is not told of them.
        self.provider = ""
        self.on_import, self._has_read_rank = on_import, False
        self._imported: list[str] = []
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, /
    ) -> importlib.machinery.ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        if source.file is None:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = source.folders
            return spec
        running = self._running

        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                with running(name):
                    super().exec_module(module)

        return importlib.util.spec_from_file_location(
            name,
            source.file,
            loader=Loader(name, source.file),
            submodule_search_locations=source.folders,
        )

    @contextmanager
    def importing(self) -> Iterator[None]:
        """`on_import` waits for the outermost of these, as modules change each other on import."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth and self._imported:
            news = self._imported, self._has_read_rank
            self._imported, self._has_read_rank = [], False
            self.on_import(*news)

    @contextmanager
    def _running(self, name: str) -> Iterator[None]:
        package = self.provider.rpartition(".")[0] or self.provider
        with self.importing(), self._watching_environment():
            before, had_read_rank = len(self._imported), self._has_read_rank
            yield
            self._imported.append(name)
            if f"{name}.".startswith(f"{package}.") or package.startswith(f"{name}."):
                del self._imported[before:]
                self._has_read_rank = had_read_rank

    @contextmanager
    def _watching_environment(self) -> Iterator[None]:
        plain = type(os.environ)

        def read(environment: os._Environ[str], name: str) -> str:
            if name in RANK_VARIABLES and _module_being_imported() in self.sources:
                self._has_read_rank = True
            return plain.__getitem__(environment, name)

        os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": read})
        try:
            yield
        finally:
            os.environ.__class__ = plain


def _module_being_imported() -> str | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


def _folders(variables: Mapping[str, Any]) -> list[str] | None:
    return [str(each) for each in variables["__path__"]] if "__path__" in variables else None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), *site.getsitepackages()]  # noqa: PTH120
    # On Windows one of these is the environment's root, which may be the project's.
    return tuple(each + os.sep for each in folders if each != sys.prefix)
