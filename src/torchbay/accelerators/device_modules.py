"""The one place that talks to torch's module for a kind of device, such as ``torch.npu``.

Any function of the module may be missing, and so may the module.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import attrs
import torch

#: Any: each vendor decides what its functions take and give.
Function: TypeAlias = Callable[..., Any]

#: Each figure's function in the module, and its key in ``torch.accelerator.memory_stats``.
_MEMORY_FIGURES = {
    "allocated_bytes": ("memory_allocated", "allocated_bytes.all.current"),
    "peak_allocated_bytes": ("max_memory_allocated", "allocated_bytes.all.peak"),
    "reserved_bytes": ("memory_reserved", "reserved_bytes.all.current"),
}


@attrs.frozen
class _StandIn:
    """A function that torchbay has lent to a module."""

    _function: Function

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(*args, **kwargs)


def device_module(kind: str) -> ModuleType | None:
    """The module, or ``None`` for a kind that has none."""
    try:
        module: ModuleType = torch.get_device_module(kind)
    except RuntimeError:
        return None
    return module


def function(kind: str, name: str) -> Function | None:
    """The module's own function of that name."""
    found = getattr(device_module(kind), name, None)
    return found if callable(found) and not isinstance(found, _StandIn) else None


def for_device(device: torch.device, name: str) -> Function | None:
    """That function, with `device` as its last argument unless it takes none."""
    if (own := function(device.type, name)) is None:
        return None

    def call(*args: object) -> object:
        try:
            return own(*args, device)
        except TypeError:  # A function in C has no signature that would tell.
            return own(*args)

    return call


@contextlib.contextmanager
def lending(kind: str, **functions: Function) -> Iterator[None]:
    """Inside, the module has those of the functions that it lacked."""
    module = device_module(kind)
    with contextlib.ExitStack() as lent:
        for name, each in functions.items():
            if module is not None and not hasattr(module, name):
                setattr(module, name, _StandIn(each))
                lent.callback(vars(module).pop, name, None)
        yield


def completed(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """torch calls these without looking for them, as in Adam's step, or else does not seed."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    index = device.index or 0
    return lending(
        device.type,
        is_available=lambda: True,
        device_count=lambda: index + 1,
        current_device=lambda: index,
        _is_in_bad_fork=lambda: False,
    )


def accelerator_kind() -> str | None:
    """The kind of device that ``torch.accelerator`` stands for."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def device_count(kind: str) -> int:
    """A module that cannot count has the one device that it was written for."""
    count = function(kind, "device_count")
    return int(count()) if count else int(device_module(kind) is not None)


def select(device: torch.device) -> None:
    """Make `device` the current one of its kind."""
    # Not torch.accelerator.set_device_index, which silently does nothing on some vendors' devices.
    set_device = function(device.type, "set_device")
    if set_device is not None and device.index is not None:
        set_device(device.index)


def synchronize(device: torch.device) -> None:
    """Wait for the device's queue, if there is a way to."""
    if own := for_device(device, "synchronize"):
        own()
    elif accelerator_kind() == device.type:
        try:
            torch.accelerator.synchronize(device)
        except RuntimeError as error:
            if "doesn't support" not in str(error):  # Any other comes from the queued work.
                raise


def memory_stats(device: torch.device) -> dict[str, float]:
    """Those of the usual memory figures that the module has, or else ``torch.accelerator``."""
    readers = {name: for_device(device, own) for name, (own, _) in _MEMORY_FIGURES.items()}
    general: dict[str, float] = {}
    if not all(readers.values()) and accelerator_kind() == device.type:
        with contextlib.suppress(RuntimeError):  # The device has no allocator of torch's kind.
            general = torch.accelerator.memory_stats(device)
    figures = {name: general[key] for name, (_, key) in _MEMORY_FIGURES.items() if key in general}
    return figures | {name: read() for name, read in readers.items() if read}
