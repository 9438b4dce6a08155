"""What a registry holds under a name: a spec, or an import that is put off until it is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import attrs

from torchbay.core.messages import describe_error, package_of, short_repr
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException

T = TypeVar("T")


class Target(Protocol):
    """Where a lazy entry's factory or spec comes from."""

    def load(self) -> object:
        """Import it, or raise an error that says whose it is."""

    def provides(self, factory: object) -> bool:
        """Whether registering this factory is the target's own module registering itself."""


class ImportPath:
    """The target of `Registry.add_lazy`."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path
        given: object = path
        module, _, attribute = given.partition(":") if isinstance(given, str) else ("", "", "")
        if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
            raise MisconfigurationException(
                f"{short_repr(given)} is not an import path. Write the module, a colon and the "
                "name in it, as in 'my_package.codecs:Zip'."
            )

    def load(self) -> object:
        import pkgutil  # Not above, because `import torchbay` has a time budget.

        try:
            return pkgutil.resolve_name(self.path)
        except (Exception, SystemExit) as error:
            raise MisconfigurationException(
                f"The entry {self.name!r} failed to import {self.path}: {describe_error(error)}. "
                "Install what is missing, or correct the path."
            ) from error

    def provides(self, factory: object) -> bool:
        module, _, attribute = self.path.partition(":")
        is_same_name = getattr(factory, "__qualname__", None) == attribute
        return is_same_name and package_of(factory) == module.partition(".")[0]


@attrs.define(eq=False, repr=False)
class LazySpec(Generic[T]):
    """A target, and its spec once that has been imported and validated."""

    target: Target
    _validate: Callable[[object], Spec[T]]
    _spec: Spec[T] | None = None

    def resolve(self) -> Spec[T]:
        """Import and check. A failure is not remembered, so each later request shows it again."""
        if (known := self.loaded()) is not None:
            return known
        try:
            imported = self.target.load()
        except BaseException:
            self._spec = None  # The module may have registered itself before it failed.
            raise
        self._spec = self._spec or self._validate(imported)
        return self._spec

    def loaded(self) -> Spec[T] | None:
        return self._spec

    def adopt(self, spec: Spec[T]) -> bool:
        """Take the spec from a target that also uses the decorator, which is no clash."""
        if self._spec is not None or not self.target.provides(spec.factory):
            return False
        self._spec = spec
        return True

    def __repr__(self) -> str:
        return "<not imported>" if self._spec is None else repr(self._spec)


@attrs.frozen
class Entry(Generic[T]):
    """What a registry holds under one name."""

    #: The registered name.
    name: str
    #: A one-line description, which may be empty.
    description: str
    #: Who supplied it: ``built-in``, an installed package, or the factory's name or import path.
    origin: str
    _source: Spec[T] | LazySpec[T]

    @property
    def spec(self) -> Spec[T]:
        """How to build it. For a lazy or installed entry, the first read imports it."""
        return self._source if isinstance(self._source, Spec) else self._source.resolve()
