"""What a registry holds under a name: a spec, or an import that is put off until it is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import attrs

from torchbay.core import imports
from torchbay.core.entry_points import Plugin
from torchbay.core.messages import describe_error, package_of, qualified_name, short_repr
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException

T = TypeVar("T")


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
        """Whether registering this factory is the target's own module registering itself."""
        module, _, attribute = self.path.partition(":")
        is_same_name = getattr(factory, "__qualname__", None) == attribute
        return is_same_name and package_of(factory) == module.partition(".")[0]


@attrs.define(eq=False, repr=False)
class LazySpec(Generic[T]):
    """A target, and its spec once that has been imported and validated."""

    target: ImportPath | Plugin
    _validate: Callable[[object], Spec[T]]
    _spec: Spec[T] | None = None
    #: What the target's module registered under this name, perhaps halfway through its import.
    _offered: Spec[T] | None = None

    def resolve(self) -> Spec[T]:
        """Import and check. A failure is not remembered, so each later request shows it again."""
        if self._spec is None:
            with imports.importing():
                imported = self.target.load()  # It waits for a thread that is importing it.
            self._spec = self._offered or self._validate(imported)
        return self._spec

    def loaded(self) -> Spec[T] | None:
        return self._spec or self._offered

    def adopt(self, spec: Spec[T]) -> bool:
        """Take the spec from a target that also uses the decorator, which is no clash."""
        if self._spec is not None or not self.target.provides(spec.factory):
            return False
        if self._offered is not None and not _is_defined_again(self._offered.factory, spec.factory):
            return False

        def withdraw() -> None:
            if self._offered is spec:
                self._offered = None

        self._offered = spec
        imports.record(spec, withdraw)
        return True

    def __repr__(self) -> str:
        return repr(known) if (known := self.loaded()) else "<not imported>"


def _is_defined_again(old: object, new: object) -> bool:
    """As it is when a module runs again, because the program's own import of it failed."""
    return old is not new and qualified_name(old) == qualified_name(new)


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
