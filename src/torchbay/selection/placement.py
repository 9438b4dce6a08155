"""`resolve`: a backend and its devices, or an error. Never another device instead."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeAlias

import attrs

from torchbay import accelerators
from torchbay.core.contract import Contract
from torchbay.core.messages import listed, short_repr
from torchbay.core.registry import Registry
from torchbay.core.spec import Spec
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend
from torchbay.selection.choice import best_backend, named_backend
from torchbay.selection.grammar import DevicesArgument, Request, parse_request

if TYPE_CHECKING:
    import torch

#: What a user may pass as ``accelerator``.
AcceleratorArgument: TypeAlias = "str | torch.device | Spec[Accelerator] | Accelerator"


@attrs.frozen
class Placement:
    """Where a run will happen."""

    #: The backend's registered name; for an instance, its class's name.
    name: str
    #: The backend.
    accelerator: Accelerator
    #: What its ``get_parallel_devices`` gave, as a list.
    parallel_devices: list[object]


def resolve(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    registry: Registry[Accelerator] | None = None,
) -> Placement:
    """Choose a backend and its devices.

    `accelerator` is ``"auto"``, a name, ``"name:index"``, a ``torch.device``, a `Spec` or an
    instance. `devices` is ``"auto"``, a count, or indices in a list or a string.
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
        if name.strip().lower() != "auto":
            backend = named_backend(name, registry)
        else:
            backend = (
                named_backend(request.kind, registry) if request.kind else best_backend(registry)
            )
    elif isinstance(accelerator, Spec):
        backend = Backend.of_spec(accelerator)
    else:
        backend = _given_backend(accelerator)

    if reason := backend.why_unavailable():
        raise MisconfigurationException(
            f"The backend {backend.name!r} is not available: {reason}. "
            "Put that right, or choose one that `torchbay list` shows as available."
        )
    found = backend.devices(request.devices or auto_count or backend.auto_count())
    kinds = {backend.name.lower(), *(str(device).partition(":")[0] for device in found)}
    if request.kind is not None and request.kind not in kinds:
        raise MisconfigurationException(
            f"devices={short_repr(devices)} names {short_repr(request.kind)} devices, which "
            f"contradicts accelerator={short_repr(accelerator)}. Make the two agree, or give "
            "bare indices."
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
            f"accelerator={short_repr(accelerator)}: one index may follow the colon, as in "
            "'name:0'. Name several with `devices`."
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
