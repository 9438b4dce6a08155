"""A registry's own record of one name: the entry, and what building it has shown so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeVar

from torchbay.core.contract import Contract
from torchbay.core.entry import Entry
from torchbay.core.lazy import ImportPath, LazySpec
from torchbay.core.messages import qualified_name
from torchbay.core.spec import Builder, Spec
from torchbay.core.validation import validate_before_build, validate_product
from torchbay.errors import MisconfigurationException

T = TypeVar("T")


class Registration(Generic[T]):
    def __init__(
        self, contract: Contract, entry: Entry[T], source: Spec[T] | LazySpec[T], is_override: bool
    ) -> None:
        self.entry, self.source, self.is_override = entry, source, is_override
        self._contract = contract
        self._builder: Builder[T] | None = None
        self._validated_class: type | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Registration, (self._contract, self.entry, self.source, self.is_override)

    @property
    def builder(self) -> Builder[T]:
        # Not a cached_property: before Python 3.12 it would hold a shared lock over the import.
        if self._builder is None:
            name, spec = self.entry.name, self.entry.spec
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

    @property
    def owner(self) -> str:
        """The origin, with the package if the origin is a label such as ``built-in``."""
        origin = self.entry.origin
        target = self.source.target if isinstance(self.source, LazySpec) else None
        if isinstance(target, ImportPath) and target.path != origin:
            return f"{target.path.partition(':')[0].partition('.')[0]} ({origin})"
        return origin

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
