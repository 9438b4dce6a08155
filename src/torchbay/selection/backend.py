"""Calling a backend: its hooks, found once, and errors and invalid results that name it."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from torchbay.core.messages import describe_error, short_repr
from torchbay.core.registry import Registry
from torchbay.core.secrets import HIDDEN, safe_repr, secrets_in, without
from torchbay.core.spec import Spec, secrets_of
from torchbay.errors import ContractError, MisconfigurationException, TorchbayError
from torchbay.protocols import Accelerator, Devices

R = TypeVar("R")


if TYPE_CHECKING:
    import torch


@attrs.frozen(kw_only=True)
class Hooks:
    """Each field is the bound hook of that name in `torchbay.protocols`, or ``None``."""

    setup_environment: Callable[[torch.device], None] | None
    #: Any: it takes the Trainer, which lies in a later layer.
    setup: Callable[[Any], None] | None
    teardown: Callable[[], None] | None
    get_device_stats: Callable[[torch.device], Mapping[str, float]] | None
    synchronize: Callable[[torch.device], None] | None
    mark_step: Callable[[], None] | None
    distributed_backend: Callable[[], str] | None
    auto_priority: Callable[[], int | None] | None
    unavailable_reason: Callable[[], str | None] | None
    has_hardware: Callable[[], bool] | None
    supported_precisions: Callable[[], Collection[str]] | None
    supported_strategies: Callable[[], Sequence[str]] | None
    manual_seed: Callable[[int, torch.device], None] | None
    get_rng_state: Callable[[torch.device], torch.Tensor] | None
    set_rng_state: Callable[[torch.Tensor, torch.device], None] | None
    pinned_transfers: Callable[[], bool] | None

    @classmethod
    def of(cls, accelerator: Accelerator) -> Hooks:
        bound = {name: getattr(accelerator, name, None) for name in attrs.fields_dict(cls)}
        if bound["setup_environment"] is None:
            bound["setup_environment"] = getattr(accelerator, "setup_device", None)
        return cls(**bound)


@attrs.frozen
class Backend:
    """An `Accelerator` instance, with its name and its hooks."""

    name: str
    accelerator: Accelerator = attrs.field(repr=safe_repr)
    hooks: Hooks = attrs.field(init=False, eq=False, repr=False)

    @hooks.default
    def _bind_hooks(self) -> Hooks:
        return Hooks.of(self.accelerator)

    @classmethod
    def build(cls, name: str, registry: Registry[Accelerator]) -> Backend:
        try:
            return cls(name, registry.get(name))
        except TorchbayError:
            raise
        except Exception as error:  # noqa: BLE001 - raised again, with the backend's name
            spec = registry[name].spec
            said = without(secrets_of(spec), describe_error(error))
            raise MisconfigurationException(
                f"The backend {name!r} failed to build from {short_repr(spec)}: {said}"
            ) from _unless_it_leaks(error, said)

    @classmethod
    def of_spec(cls, spec: Spec[Accelerator]) -> Backend:
        """Build a spec with every check that a registered one gets, under its factory's name."""
        name = getattr(spec.factory, "__name__", type(spec.factory).__name__)
        registry = Registry(Accelerator)
        registry.add(name, spec)
        return cls.build(name, registry)

    def __reduce__(self) -> tuple[type[Backend], tuple[str, Accelerator]]:
        return Backend, (self.name, self.accelerator)

    def ask(self, method: str, bound: Callable[..., R], *args: object) -> R:
        """Call one of the backend's methods."""
        try:
            return bound(*args)
        except Exception as error:  # noqa: BLE001 - raised again, with the backend's name
            call = f"{method}({', '.join(map(repr, args))})"
            text = str(error) if isinstance(error, TorchbayError) else describe_error(error)
            said = without(secrets_in(self.accelerator), text)
            raise MisconfigurationException(
                f"The backend {self.name!r} failed in {call}: {said}"
            ) from _unless_it_leaks(error, said)

    def why_unavailable(self) -> str | None:
        """The reason, or ``None`` if the hardware is there."""
        available: object = self.ask("is_available", self.accelerator.is_available)
        if available not in (True, False):
            raise self._invalid_result("is_available()", available, "True or False")
        if available:
            return None
        explain = self.hooks.unavailable_reason
        reason = (explain and self.ask("unavailable_reason", explain)) or "is_available() is false"
        return without(secrets_in(self.accelerator), str(reason))

    def priority(self) -> int | None:
        """Its priority for ``accelerator="auto"``, or ``None`` if it takes no part."""
        hook = self.hooks.auto_priority
        priority: object = self.ask("auto_priority", hook) if hook else None
        if priority is not None and not isinstance(priority, int):
            raise self._invalid_result("auto_priority()", priority, "an int or None")
        return priority

    def auto_count(self) -> int:
        count: object = self.ask("auto_device_count", self.accelerator.auto_device_count)
        if isinstance(count, bool) or not isinstance(count, numbers.Integral):
            raise self._invalid_result("auto_device_count()", count, "an int")
        if int(count) < 1:
            raise MisconfigurationException(
                f"The backend {self.name!r} is available, but its auto_device_count() is {count}, "
                "and a run needs a device. Check the hardware, or choose another backend."
            )
        return int(count)

    def devices(self, request: Devices) -> list[object]:
        """The backend's devices for a count or a list of indices."""
        count = request if isinstance(request, int) else len(request)
        parsed = self.ask("parse_devices", self.accelerator.parse_devices, request)
        devices = self.ask("get_parallel_devices", self.accelerator.get_parallel_devices, parsed)
        if isinstance(devices, str | bytes) or not isinstance(devices, Sequence):
            raise self._invalid_result(f"get_parallel_devices({parsed!r})", devices, "a sequence")
        if len(devices) < count:
            raise MisconfigurationException(
                f"The backend {self.name!r} was asked for {count} device(s) but gave {devices!r}, "
                "which is too few. Ask for fewer devices, or fix its get_parallel_devices."
            )
        return list(devices)

    def _invalid_result(self, call: str, answer: object, wanted: str) -> ContractError:
        return ContractError(
            f"The backend {self.name!r} returned {short_repr(answer)} from {call}, but that must "
            f"be {wanted}. Fix the backend, and test it with `torchbay check`."
        )


def _unless_it_leaks(error: Exception, said: str) -> Exception | None:
    """The cause to chain. A traceback would print its message, secrets and all."""
    return None if HIDDEN in said else error
