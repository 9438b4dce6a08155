"""The accelerator registry's class: narrower for type checkers, and with Lightning's names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Literal, ParamSpec, Protocol, TypeVar, cast, overload

import attrs

from torchbay.accelerators import vendor
from torchbay.accelerators.table import BUILT_IN
from torchbay.core.entry import Entry
from torchbay.core.messages import did_you_mean, qualified_name
from torchbay.core.registry import OMITTED, Omitted, Registration, Registry
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException, UnknownNameError
from torchbay.protocols import Accelerator

# Only `(F) -> F` both rejects a bad class and keeps a good one's own type, and F's bound cannot
# be a registry's T. Hence a subclass for this one T.
F = TypeVar("F", bound=Callable[..., Accelerator])
Bare = TypeVar("Bare", bound=Callable[[], Accelerator])
A = TypeVar("A", bound=Accelerator)
P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)


class AcceleratorRegistrar(Protocol[T_co]):
    """The decorator that `AcceleratorRegistry.register` returns. The mypy plugin reads its T."""

    def __call__(self, factory: F, /) -> F: ...


class BareAcceleratorRegistrar(Protocol[T_co]):
    """The same where no init params were given, so that the factory must need none."""

    def __call__(self, factory: Bare, /) -> Bare: ...


@attrs.frozen
class AcceleratorEntry(Entry[Accelerator]):
    """An entry that can also be read as Lightning's dict."""

    @overload
    def __getitem__(self, key: Literal["description", "accelerator_name"]) -> str: ...
    @overload
    def __getitem__(self, key: Literal["init_params"]) -> Mapping[str, object]: ...
    @overload
    def __getitem__(self, key: Literal["accelerator"]) -> Callable[..., Accelerator]: ...
    def __getitem__(self, key: str) -> object:
        readers: dict[str, Callable[[], object]] = {
            "accelerator": lambda: self.spec.factory,
            "accelerator_name": lambda: self.name,
            "description": lambda: self.description,
            "init_params": lambda: self.spec.init_params,
        }
        if key not in readers:
            raise UnknownNameError(
                f"An entry has no key {key!r}.{did_you_mean(key, readers)} "
                f"Use one of: {', '.join(readers)}."
            )
        return readers[key]()


class AcceleratorRegistry(Registry[Accelerator]):
    """A ``Registry[Accelerator]`` that reserves the name ``auto``.

    It also answers to the name of the device that a vendor has added to torch, but does not list
    that name, which would load torch.
    """

    _entry_class = AcceleratorEntry

    # The forms are those of the base class, with one more for `accelerator=`. The first ignore:
    # narrowing what the base class accepts is the purpose of this override.
    @overload  # type: ignore[override]
    def register(
        self, name: str, *, description: str = "", override: bool = False
    ) -> BareAcceleratorRegistrar[Accelerator]: ...
    @overload
    def register(
        self,
        name: str,
        *,
        factory: Omitted = OMITTED,
        accelerator: None = None,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> AcceleratorRegistrar[Accelerator]: ...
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
        self,
        name: str,
        *,
        accelerator: F,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> F: ...
    @overload
    def register(
        self, name: str, factory: Callable[P, A], /, *args: P.args, **init_params: P.kwargs
    ) -> Callable[P, A]: ...
    def register(  # type: ignore[misc]
        self,
        name: str,
        factory: object = OMITTED,
        *,
        description: str = "",
        override: bool = False,
        **init_params: object,
    ) -> object:
        """As `Registry.register`. ``accelerator=`` is Lightning's name for the factory."""
        alias = init_params.pop("accelerator", None)
        if alias is not None and factory is not OMITTED:
            raise MisconfigurationException(
                f"register({name!r}) got two factories, {qualified_name(factory)} and "
                f"accelerator={qualified_name(alias)}. Pass one; give an init param called "
                "'accelerator' through add and Spec.of."
            )
        given = factory if alias is None else alias
        return self._register(name, given, description, override, init_params)

    def available_accelerators(self) -> list[str]:
        """All names, as in Lightning: whether or not the hardware is there."""
        return list(self)

    def __getitem__(self, name: str) -> AcceleratorEntry:
        # The cast: `_entry_class` makes every entry one of these.
        return cast(AcceleratorEntry, super().__getitem__(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._is_torchs_device(name)

    def remove(self, name: str) -> None:
        """Remove a name and its entry."""
        super()._find(name)
        super().remove(name)

    def _find(self, name: object) -> Registration[Accelerator]:
        if super().__contains__(name) or not self._is_torchs_device(name):
            return super()._find(name)
        return self._with_vendor_device()._find(name)  # noqa: SLF001 - a copy of this object

    def _is_torchs_device(self, name: object) -> bool:
        """torch is loaded only to see the device of a package that it would load with itself."""
        if not isinstance(name, str) or name in BUILT_IN:
            return False
        from importlib.metadata import entry_points  # It is slow to import.

        may_have_one = "torch" in sys.modules or entry_points(group="torch.backends")
        return bool(may_have_one) and name == vendor.vendor_kind()

    def _with_vendor_device(self) -> AcceleratorRegistry:
        kind = vendor.vendor_kind()
        if kind is None or super().__contains__(kind) or kind in BUILT_IN:
            return self
        extended, spec = self.copy(), Spec.of(vendor.VendorDevice, kind=kind)
        extended._put(kind, "A device added to torch", f"torch.{kind}", spec)  # noqa: SLF001
        return extended

    def __str__(self) -> str:
        return f"Registered Accelerators: {', '.join(self)}"

    def _check_name(self, name: object) -> None:
        super()._check_name(name)
        if str(name).lower() == "auto":
            raise MisconfigurationException(
                f"{name!r} cannot be a name: it is reserved for accelerator='auto'. Choose "
                "another name, and define auto_priority() if 'auto' should pick the backend."
            )
