"""`resolve` gives the backend and the devices that were asked for, or raises an error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import attrs

from torchbay import accelerators
from torchbay.core.contract import Contract
from torchbay.core.messages import listed, short_repr
from torchbay.core.registry import Registry
from torchbay.core.secrets import safe_repr
from torchbay.core.spec import Spec
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.protocols import Accelerator, Devices
from torchbay.selection.backend import Backend
from torchbay.selection.choice import best_backend, named_backend
from torchbay.selection.grammar import DevicesArgument, Request, parse_request

if TYPE_CHECKING:
    import torch

#: What a user may pass as ``accelerator``.
AcceleratorArgument: TypeAlias = "str | torch.device | Spec[Accelerator] | Accelerator"


@attrs.frozen
class Placement:
    """The backend and the devices that a run will use."""

    #: The backend's registered name. For an instance or a `Spec`, its class's or factory's.
    name: str
    #: The backend.
    accelerator: Accelerator = attrs.field(repr=safe_repr)
    #: What its ``get_parallel_devices`` returned, as a list.
    parallel_devices: list[object]


@attrs.frozen(kw_only=True)
class Meaning:
    """What ``"auto"`` stands for in a script that ``torchbay run`` has started."""

    name: str
    #: In place of the registered one, where init params were given.
    spec: Spec[Accelerator] | None
    devices: Devices | None

    def covers(self, name: str) -> bool:
        return name.strip().lower() in ("auto", self.name.lower())

    def backend(self) -> Backend:
        """A new instance, so that each run of the script has its hooks called in their order."""
        if self.spec is None:
            return named_backend(self.name, accelerators.registry)
        return Backend(self.name, Backend.of_spec(self.spec).accelerator)


# Not a context variable, which the script's threads would not inherit.
_meanings: list[Meaning] = []


@contextlib.contextmanager
def auto_meaning(meaning: Meaning) -> Iterator[None]:
    _meanings.append(meaning)
    try:
        yield
    finally:
        _meanings.pop()


def resolve(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    registry: Registry[Accelerator] | None = None,
) -> Placement:
    """Choose a backend and its devices.

    `accelerator` is ``"auto"``, a name, ``"name:index"``, a ``torch.device``, a `Spec` or an
    instance. `devices` is ``"auto"``, a count, or indices in a list or a string. If the
    request cannot be met, it raises an error, and never falls back to another device.
    """
    return place(accelerator, devices, registry)


def place(
    accelerator: object, devices: object, registry: object, auto_count: int | None = None
) -> Placement:
    """`resolve`, for callers that may know better than the backend what ``"auto"`` counts."""
    request = parse_request(devices)
    if registry is None:
        registry = accelerators.registry
    if not isinstance(registry, Registry):
        raise MisconfigurationException(
            f"registry={short_repr(registry)}: this must be a Registry. Pass "
            "Registry(Accelerator), a copy of torchbay.registry, or nothing."
        )

    if isinstance(accelerator, str) or _is_torch_device(accelerator):
        name, request = _split_index(str(accelerator), request, devices)
        is_auto = name.strip().lower() == "auto"
        name = request.kind if is_auto and request.kind else name
        if _meanings and _meanings[-1].covers(name):
            backend = _meanings[-1].backend()
            request = attrs.evolve(request, devices=request.devices or _meanings[-1].devices)
        elif is_auto and not request.kind:
            backend = best_backend(registry)
        else:
            backend = named_backend(name, registry)
    elif isinstance(accelerator, Spec):
        backend = Backend.of_spec(accelerator)
    else:
        backend = _given_backend(accelerator)

    if reason := backend.why_unavailable():
        raise MisconfigurationException(
            f"The backend {backend.name!r} is not available: {reason}. "
            "Fix that, or choose a backend that `torchbay list` shows as available."
        )
    found = backend.devices(request.devices or auto_count or backend.auto_count())
    kinds = {backend.name.lower(), *(str(device).partition(":")[0] for device in found)}
    if request.kind is not None and request.kind not in kinds:
        raise MisconfigurationException(
            f"devices={short_repr(devices)} names {short_repr(request.kind)} devices, which "
            f"contradicts accelerator={short_repr(accelerator)}. Make the two agree, or give "
            "the indices without a device type."
        )
    return Placement(backend.name, backend.accelerator, found)


def _is_torch_device(value: object) -> bool:
    # Nobody can hold a torch.device before torch is imported.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].device)


def _split_index(accelerator: str, request: Request, devices: object) -> tuple[str, Request]:
    """Move the index of ``"name:index"`` into the request."""
    name, colon, index = accelerator.partition(":")
    if not colon:
        return name, request
    if not (index.isascii() and index.strip().isdigit()):
        raise MisconfigurationException(
            f"accelerator={short_repr(accelerator)}: the colon must be followed by one index, as "
            "in 'name:0'. Use `devices` to choose several devices."
        )
    indices = parse_request(f"[{index}]").devices
    if request.devices not in (None, 1, indices):
        raise MisconfigurationException(
            f"accelerator={short_repr(accelerator)} names one device, which contradicts "
            f"devices={short_repr(devices)}. Pass accelerator={short_repr(name)}, or leave "
            "`devices` out."
        )
    return name, Request(indices, request.kind)


def _given_backend(accelerator: object) -> Backend:
    has_some_method = any(hasattr(accelerator, name) for name in Accelerator.__abstractmethods__)
    if not has_some_method:
        raise MisconfigurationException(
            f"accelerator={short_repr(accelerator)}: this must be 'auto', a name, 'name:index', a "
            "torch.device, a Spec or a backend instance. `torchbay list` shows the names."
        )
    problems = Contract(Accelerator).problems(accelerator, is_class=False)
    if problems or not isinstance(accelerator, Accelerator):
        headline = f"accelerator={short_repr(accelerator)} is not an Accelerator"
        raise ContractError(listed(headline, problems))
    return Backend(type(accelerator).__name__, accelerator)
