"""Which backend a name, or ``"auto"``, stands for."""

from torchbay.accelerators import vendor
from torchbay.accelerators.accelerator_registry import AcceleratorRegistry
from torchbay.accelerators.table import BUILT_IN
from torchbay.core.messages import warn
from torchbay.core.registry import Registry
from torchbay.core.signatures import REQUIRED
from torchbay.errors import MisconfigurationException, TorchbayError
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend

_REMEDY = "Fix that, or pass accelerator='cpu'."


def named_backend(name: str, registry: Registry[Accelerator]) -> Backend:
    return Backend.build(*look_up(name, registry))


def look_up(name: str, registry: Registry[Accelerator]) -> tuple[str, Registry[Accelerator]]:
    """The name as it is, or else stripped and in lower case, and the registry to read it from."""
    if name in registry:
        return name, registry
    registry, relaxed = with_vendor_device(registry), name.strip().lower()
    return (relaxed if name not in registry and relaxed in registry else name), registry


def best_backend(registry: Registry[Accelerator]) -> Backend:
    """The available backend of highest priority; among equals, the first registered."""
    registry = with_vendor_device(registry)
    ranked: list[tuple[int, Backend]] = []
    for name in registry:
        try:
            if _cannot_take_part(name, registry):
                continue
            backend = Backend.build(name, registry)
            if (priority := _priority(backend, registry)) is not None:
                ranked.append((priority, backend))
        except TorchbayError as error:
            _warn_of_skip(name, error)
    unusable: list[str] = []
    for _, backend in sorted(ranked, key=lambda pair: -pair[0]):
        try:
            if (reason := backend.why_unavailable()) is None:
                for each in unusable if backend.name == "cpu" else ():
                    warn(f"accelerator='auto' picks the CPU, though {each}. {_REMEDY}")
                return backend
            if backend.hooks.has_hardware and backend.ask(
                "has_hardware", backend.hooks.has_hardware
            ):
                unusable.append(f"this machine has {backend.name!r} hardware: {reason}")
        except TorchbayError as error:
            _warn_of_skip(backend.name, error)
    raise MisconfigurationException(
        f"accelerator='auto' found no backend: none of {list(registry)} is available and has an "
        "auto_priority(). Pass a backend's name, or add that hook to one."
    )


def with_vendor_device(registry: Registry[Accelerator]) -> Registry[Accelerator]:
    """The registry, or a copy that also names the device which a vendor has added to torch."""
    if isinstance(registry, AcceleratorRegistry):
        return registry._with_vendor_device()  # noqa: SLF001 - kept out of the public API
    return registry


def _torch_device_kind(registry: Registry[Accelerator]) -> str | None:
    """The kind of device that torch has, unless the registry is one that the user made empty."""
    return vendor.vendor_kind() if isinstance(registry, AcceleratorRegistry) else None


def _priority(backend: Backend, registry: Registry[Accelerator]) -> int | None:
    """A backend that takes the name of torch's device keeps its priority, unless it states one."""
    if backend.hooks.auto_priority or backend.name != _torch_device_kind(registry):
        return backend.priority()
    if backend.name not in BUILT_IN:
        return vendor.VendorDevice(backend.name).auto_priority()
    built_in = Registry(Accelerator)
    built_in.add_lazy(backend.name, BUILT_IN[backend.name][0])
    return Backend.build(backend.name, built_in).priority()


def _cannot_take_part(name: str, registry: Registry[Accelerator]) -> bool:
    """Whether it lacks both init params and a priority, so that skipping it needs no warning."""
    spec = registry[name].spec
    is_incomplete = any(value is REQUIRED for value in spec.init_params.values())
    has_priority = hasattr(spec.factory, "auto_priority") or name == _torch_device_kind(registry)
    return is_incomplete and isinstance(spec.factory, type) and not has_priority


def _warn_of_skip(name: str, error: TorchbayError) -> None:
    warn(f"accelerator='auto' skips {name!r}. {error}")
