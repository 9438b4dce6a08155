"""The generic registry: names for checked specs."""

from __future__ import annotations

import contextlib
import copy
import enum
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Annotated, Any, Protocol, TypeVar, overload

from typing_extensions import Self

from torchbay.core.contract import Contract
from torchbay.core.entry import Entry
from torchbay.core.lazy import ImportPath
from torchbay.core.messages import short_repr
from torchbay.core.name_table import NameTable, is_word
from torchbay.core.parameters import without_type_arguments
from torchbay.core.spec import Spec
from torchbay.errors import ContractError, MisconfigurationException

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
D = TypeVar("D")
F = TypeVar("F", bound=Callable[..., object])


class Omitted(enum.Enum):
    """Marks an argument that was left out, where ``None`` is a value like any other."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED = Omitted.OMITTED


class Registrar(Protocol[T_co]):
    """The decorator that `Registry.register` returns. The mypy plugin reads its name and its T."""

    def __call__(self, factory: F, /) -> F: ...


class Registry(NameTable[T]):
    """Named factories of objects that satisfy one Protocol or base class.

    ``Registry(Codec)`` is a ``Registry[Codec]``. Names are listed in the order in which they were
    first registered. A call that fails changes nothing, and a registry is thread-safe.

    :param entry_points: An entry-point group. Its plugins are listed when the registry is first
        read, after the names that are already registered. Each is imported on first use.
    """

    # Type checkers refuse a Protocol class where `type[T]` is asked for, but take it as a callable.
    def __init__(self, interface: Callable[..., T], /, *, entry_points: str | None = None) -> None:
        cls: object = without_type_arguments(interface)
        if not isinstance(cls, type) or cls in (types.UnionType, Annotated):
            raise ContractError(
                f"Registry({short_repr(interface)}): the argument must be a Protocol or a base "
                "class, as in Registry(Codec)."
            )
        if entry_points is not None and not is_word(entry_points):
            raise MisconfigurationException(
                f"entry_points={short_repr(entry_points)}: this must be the name of one "
                "entry-point group, as in 'myapp.codecs'."
            )
        super().__init__(Contract(cls), entry_points)

    @overload
    def register(
        self, name: str, *, description: str = "", override: bool = False, **init_params: object
    ) -> Registrar[T]: ...
    @overload
    def register(
        self,
        name: str,
        factory: F,
        *,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> F: ...
    def register(
        self,
        name: str,
        factory: object = OMITTED,
        *,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> object:
        """Register a class or a function, directly or as a decorator, and return it unchanged.

        Its members, their signatures and `init_params` are checked now, and every problem is
        reported in one `ContractError`. A name that is already registered is an error unless
        `override` is true.
        """
        return self._register(name, factory, description, override, init_params)

    def add(
        self, name: str, spec: Spec[T], *, description: str = "", override: bool = False
    ) -> None:
        """Register a spec. With `Spec.of`, any type checker checks the init params."""
        self._check_options(name, description, override)
        if not isinstance(spec, Spec):
            raise ContractError(
                f"add({name!r}, {short_repr(spec)}): add takes a Spec. Pass "
                "Spec.of(factory, ...), or use register."
            )
        self._insert(name, spec, description, override)

    def add_lazy(
        self,
        name: str,
        path: str,
        *,
        description: str = "",
        override: bool = False,
        origin: str | None = None,
    ) -> None:
        """Register the class, function or spec at ``"module:name"``, without importing it.

        It is imported and checked on first use. `origin` says who supplied it, and is the path
        by default.
        """
        self._check_options(name, description, override)
        target = ImportPath(name, path)
        with self._lock:
            if not override and (taken := self._registrations.get(name)):
                raise taken.clash_with(path)
            self._put(name, description, origin or path, self._lazy(name, target), override)

    @overload
    def get(self, name: str) -> T: ...
    @overload
    def get(self, name: str, default: D) -> T | D: ...
    def get(self, name: str, default: object = OMITTED) -> object:
        """Build a new instance. For an unknown name, return `default` if one is given."""
        try:
            build = self._builders[name]
        except (KeyError, TypeError):
            pass  # Unknown or not yet built. Building is outside, to keep a factory's KeyError.
        else:
            return build()
        with self._lock:
            if default is not OMITTED and name not in self:
                return default
            registration = self._find(name)
        product = registration.create({})
        with self._lock:
            if self._registrations.get(name) is registration:
                self._builders[name] = registration.builder.without_overrides()
        return product

    def create(self, name: str, /, **overrides: object) -> T:
        """Build a new instance, with `overrides` on top of the registered init params.

        They are checked against the factory, and must give each init param that is `REQUIRED`.
        """
        return self._find(name).create(overrides)

    def from_config(self, config: Mapping[str, object], /) -> Spec[T]:
        """The spec for ``{"name": ..., "init_params": {...}}``, as read from a file or a command.

        Each value is converted to the type of the factory's annotation, and every wrong one is
        reported in one `MisconfigurationException`. A config can choose only a registered name,
        and never an import path.
        """
        from torchbay.core.config import spec_from_config  # cattrs is slow to import.

        return spec_from_config(config, lambda name: self[name].spec)

    def remove(self, name: str) -> None:
        """Remove a name and its entry."""
        with self._lock:
            self._find(name)
            del self._registrations[name]
            self._builders.pop(name, None)

    def keys(self) -> KeysView[str]:
        """A snapshot of the names."""
        return self._entries().keys()

    def values(self) -> ValuesView[Entry[T]]:
        """A snapshot of the entries. A lazy entry is not imported until its spec is read."""
        return self._entries().values()

    def items(self) -> ItemsView[str, Entry[T]]:
        """A snapshot of the names with their entries."""
        return self._entries().items()

    def copy(self) -> Self:
        """An independent registry with the same entries."""
        return copy.copy(self)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[Self]:
        """A context manager that undoes, on exit, every change made inside it by any thread."""
        before = dict(self._all())
        try:
            yield self
        finally:
            self._restore(before)

    def __getitem__(self, name: str) -> Entry[T]:
        return self._find(name).entry

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._all()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._all())

    def __repr__(self) -> str:
        return f"<Registry[{self._contract.interface.__name__}] of {list(self)}>"

    def _register(
        self,
        name: str,
        factory: object,
        description: str,
        override: bool,
        params: dict[str, object],
    ) -> object:
        self._check_options(name, description, override)

        # Any: that this is a factory of T is what `_insert` goes on to check.
        def registrar(factory: Any) -> object:
            self._insert(name, Spec(factory, params), description, override)
            return factory

        return registrar if factory is OMITTED else registrar(factory)

    def _check_options(self, name: object, description: object, override: object) -> None:
        self._check_name(name)
        if not isinstance(description, str) or not isinstance(override, bool):
            raise MisconfigurationException(
                f"description={short_repr(description)}, override={short_repr(override)}: these "
                "must be a string and a bool. Give an init param of either name through add and "
                "Spec.of."
            )


def transaction(registry: Registry[T]) -> contextlib.AbstractContextManager[None]:
    """Keep other threads out, and undo the changes made inside if an error ends it."""
    return registry._transaction()  # noqa: SLF001 - kept out of the public API
