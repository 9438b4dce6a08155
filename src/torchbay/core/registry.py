"""The generic registry: names for checked specs."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import threading
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Annotated, Any, Generic, ParamSpec, Protocol, TypeVar, overload

from typing_extensions import Self

from torchbay.core import imports
from torchbay.core.contract import Contract
from torchbay.core.entry import Entry, ImportPath, LazySpec
from torchbay.core.entry_points import Plugin, discover
from torchbay.core.messages import did_you_mean, first_names, qualified_name, short_repr, warn
from torchbay.core.signatures import without_type_arguments
from torchbay.core.spec import Builder, Spec
from torchbay.core.validation import (
    validate_before_build,
    validate_import,
    validate_product,
    validate_spec,
)
from torchbay.errors import ContractError, MisconfigurationException, UnknownNameError

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
D = TypeVar("D")
F = TypeVar("F", bound=Callable[..., object])
Bare = TypeVar("Bare", bound=Callable[[], object])

_MOST_NAMES_SHOWN = 40


class Registration(Generic[T]):
    def __init__(
        self, contract: Contract, entry: Entry[T], source: Spec[T] | LazySpec[T], is_override: bool
    ) -> None:
        self.entry, self.source, self.is_override = entry, source, is_override
        self._contract = contract
        self._builder: Builder[T] | None = None
        self._validated_class: type | None = None
        #: Builds with no further check. It is set once a product has passed.
        self.build: Callable[[], T] | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Registration, (self._contract, self.entry, self.source, self.is_override)

    @property
    def builder(self) -> Builder[T]:
        # Not a cached_property: before Python 3.12 it would hold a shared lock over the import.
        if self._builder is None:
            name, spec = self.entry.name, self.entry.spec
            if isinstance(self.source, Spec) and not imports.wait_for(self):
                raise MisconfigurationException(
                    f"{name!r} cannot be used, because the module that registered it failed to "
                    "import in another thread. Import that module to see its error."
                )
            validate_before_build(self._contract, name, spec)
            self._builder = Builder(spec, f"{name!r} ({qualified_name(spec.factory)})")
        return self._builder

    def create(self, overrides: Mapping[str, object]) -> T:
        """Build, and check the product if its class is new: overrides may steer a function."""
        product = (self._builder or self.builder).build(overrides)
        if type(product) is not self._validated_class:
            validate_product(self._contract, self.entry.name, self.entry.spec, product)
            self._validated_class = type(product)
        return product

    def clash_with(self, rival: object) -> MisconfigurationException:
        """The error for a factory or an import path that asks for this name."""
        name = self.entry.name
        claimant = rival if isinstance(rival, str) else qualified_name(rival)
        spec = self.source if isinstance(self.source, Spec) else self.source.loaded()
        if spec is not None and spec.factory == rival:
            cause = "it is already registered under that name"
        elif spec and qualified_name(spec.factory) == claimant and "<lambda>" not in claimant:
            kind = "class" if isinstance(rival, type) else "function"
            cause = (
                f"the {kind} was defined again, as happens when a cell or a module runs twice, "
                "and that name belongs to its earlier definition"
            )
        else:
            cause = f"that name belongs to {self.entry.origin}"
        return MisconfigurationException(
            f"{claimant} cannot be registered as {name!r}: {cause}. Choose another name, or pass "
            "override=True to replace it."
        )


class Omitted(enum.Enum):
    """Marks an argument that was left out, where ``None`` is a value like any other."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED = Omitted.OMITTED


class Registrar(Protocol[T_co]):
    """The decorator that `Registry.register` returns. The mypy plugin reads its name and its T."""

    def __call__(self, factory: F, /) -> F: ...


class BareRegistrar(Protocol[T_co]):
    """The same where no init params were given, so that the factory must need none."""

    def __call__(self, factory: Bare, /) -> Bare: ...


class Registry(Generic[T]):
    """Named factories of objects that satisfy one Protocol or base class.

    ``Registry(Codec)`` is a ``Registry[Codec]``. Names are listed in the order in which they were
    first registered. A call that fails changes nothing, and a registry is thread-safe.

    :param entry_points: An entry-point group. Its plugins are listed when the registry is first
        read, after the names that are already registered. Each is imported on first use.
    """

    _entry_class: type[Entry[T]] = Entry

    # Type checkers refuse a Protocol class where `type[T]` is asked for, but take it as a callable.
    def __init__(self, interface: Callable[..., T], /, *, entry_points: str | None = None) -> None:
        cls: object = without_type_arguments(interface)
        if not isinstance(cls, type) or cls in (types.UnionType, Annotated):
            raise ContractError(
                f"Registry({short_repr(interface)}): the argument must be a Protocol or a base "
                "class, as in Registry(Codec)."
            )
        if entry_points is not None and not _is_word(entry_points):
            raise MisconfigurationException(
                f"entry_points={short_repr(entry_points)}: this must be the name of one "
                "entry-point group, as in 'myapp.codecs'."
            )
        self._contract = Contract(cls)
        self._unread_group = entry_points
        self._registrations: dict[str, Registration[T]] = {}
        self._lock = threading.RLock()

    # A ParamSpec checks the init params, but no keyword may stand beside it. So each of register's
    # own keywords has a form that requires it: a form that required none would accept any mistake.
    # The ignore: `*args` is there only because a ParamSpec needs it, and is refused at run time.
    @overload
    def register(
        self, name: str, *, description: str = "", override: bool = False
    ) -> BareRegistrar[T]: ...
    @overload
    def register(
        self,
        name: str,
        *,
        factory: Omitted = OMITTED,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> Registrar[T]: ...
    @overload
    def register(
        self,
        name: str,
        factory: F,
        *,
        description: str,
        override: bool = False,
        **init_params: object,
    ) -> F: ...
    @overload
    def register(self, name: str, factory: F, *, override: bool, **init_params: object) -> F: ...
    @overload
    def register(self, name: str, *, factory: F, **init_params: object) -> F: ...
    @overload
    def register(
        self, name: str, factory: Callable[P, T], /, *args: P.args, **init_params: P.kwargs
    ) -> Callable[P, T]: ...
    def register(  # type: ignore[misc]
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
        `override` is true, which replaces the whole entry and keeps its position. A method whose
        name nearly matches an optional hook gets a warning. The init params of a pydantic model
        are the keywords that its constructor accepts, aliases included.

        For the direct form, a type checker sees only a callable with the factory's parameters.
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
        imports.undo_failed()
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
            build = self._registrations[name].build
        except (KeyError, TypeError):
            build = None
        if build is not None:
            return build()  # Outside the `try`, to keep a factory's KeyError.
        with self._lock:
            if default is not OMITTED and name not in self:
                return default
            registration = self._find(name)
        product = registration.create({})
        registration.build = registration.builder.without_overrides()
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

        A keyword that goes to an untyped ``**kwargs`` gets its type from the base class that has a
        parameter of that name, or for a class method from its class. A container of the program's,
        such as a ``Counter``, keeps its class unless its items need converting; those of the
        library that parsed the config become plain lists and dicts.
        """
        from torchbay.core.config import spec_from_config  # cattrs is slow to import.

        return spec_from_config(config, lambda name: self[name].spec)

    def remove(self, name: str) -> None:
        """Remove a name and its entry."""
        with self._lock:
            self._find(name)
            self._change(name, None)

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
            with self._lock:
                self._registrations = before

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

    def __getstate__(self) -> dict[str, object]:
        with self._lock:
            registrations = dict(self._all())
            return vars(self) | {"_registrations": registrations, "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _all(self) -> dict[str, Registration[T]]:
        """The registrations, for reading: the first call adds the installed plugins."""
        if self._unread_group is not None:
            self._add_plugins()
        return self._registrations

    def _entries(self) -> dict[str, Entry[T]]:
        with self._lock:
            return {name: each.entry for name, each in self._all().items()}

    def _find(self, name: object) -> Registration[T]:
        # A caller without a type checker may pass something unhashable.
        registration = self._all().get(name) if isinstance(name, str) else None
        if registration is None:
            raise self._unknown(name)
        return registration

    def _add_plugins(self) -> None:
        with self._lock:
            if self._unread_group is None:
                return
            plugins, problems = discover(self._unread_group)
            for plugin in plugins:
                try:
                    self._add_plugin(plugin)
                except MisconfigurationException as error:
                    problems.append(
                        f"The plugin {plugin.name!r} of {plugin.origin} is ignored: {error}"
                    )
            self._unread_group = None
        for problem in problems:  # Last, because a filter may turn a warning into an error.
            warn(problem)

    def _add_plugin(self, plugin: Plugin) -> None:
        name, taken = plugin.name, self._registrations.get(plugin.name)
        if taken is None:
            self._check_name(name)
            # Not as a change to be undone: the module that first reads a registry did not make it.
            lazy = self._lazy(name, plugin)
            entry = self._entry_class(name, plugin.description, plugin.origin, lazy)
            self._registrations[name] = Registration(self._contract, entry, lazy, False)
        elif isinstance(taken.source, Spec) and plugin.provides(taken.source.factory):
            description = taken.entry.description or plugin.description
            taken.entry = self._entry_class(name, description, plugin.origin, taken.source)
        elif not taken.is_override:
            raise MisconfigurationException(
                f"that name is taken (its origin: {taken.entry.origin}). Rename the entry point."
            )

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock:
            before = dict(self._all())
            try:
                yield
            except BaseException:
                self._registrations = before
                raise

    def _check_name(self, name: object) -> None:
        if callable(name):
            raise MisconfigurationException(
                f"register needs a name first, but got {qualified_name(name)}. "
                'Write @registry.register("name") or registry.register("name", factory).'
            )
        if not _is_word(name) or ":" in str(name):
            raise MisconfigurationException(
                f"{short_repr(name)} cannot be a name: a name is a non-empty string with no white "
                "space or ':'. Choose one such as 'my_chip'."
            )

    def _insert(self, name: str, spec: Spec[T], description: str, override: bool) -> None:
        validate_spec(self._contract, name, spec)
        imports.undo_failed()
        with self._lock:
            taken = self._registrations.get(name)
            if taken is None or override:
                self._put(name, description, qualified_name(spec.factory), spec, override)
            elif isinstance(taken.source, LazySpec) and taken.source.adopt(spec):
                entry = taken.entry
                self._put(name, description or entry.description, entry.origin, taken.source)
            else:
                raise taken.clash_with(spec.factory)

    def _lazy(self, name: str, target: ImportPath | Plugin) -> LazySpec[T]:
        return LazySpec(target, functools.partial(validate_import, self._contract, name))

    def _put(
        self,
        name: str,
        description: str,
        origin: str,
        source: Spec[T] | LazySpec[T],
        override: bool = False,
    ) -> None:
        entry = self._entry_class(name, description, origin, source)
        self._change(name, Registration(self._contract, entry, source, override))

    def _change(self, name: str, new: Registration[T] | None) -> None:
        old = self._registrations.get(name)
        self._swap(name, old, new)
        imports.record(new, lambda: self._swap(name, new, old))

    def _swap(self, name: str, old: Registration[T] | None, new: Registration[T] | None) -> None:
        with self._lock:
            if self._registrations.get(name) is not old:
                return
            if new is None:
                del self._registrations[name]
            else:
                self._registrations[name] = new

    def _unknown(self, name: object) -> UnknownNameError:
        names = list(self._entries())
        return UnknownNameError(
            f"No {self._contract.interface.__name__} is registered as {short_repr(name)}."
            f"{did_you_mean(name, names)} Register it first, or use one of the registered names: "
            f"{first_names(names, _MOST_NAMES_SHOWN) or 'none'}."
        )


def transaction(registry: Registry[T]) -> contextlib.AbstractContextManager[None]:
    """Keep other threads out, and undo the changes made inside if an error ends it."""
    return registry._transaction()  # noqa: SLF001 - kept out of the public API


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value.split() == [value]
