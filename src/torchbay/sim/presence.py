"""``torch.accelerator`` stands for the device while it is on, and overlooks it while it is off."""

from collections.abc import Callable

import attrs
import torch

from torchbay.sim import module, state
from torchbay.sim.libraries import Kernel


def _exchange(index: int) -> int:
    return state.select(index) if index >= 0 else state.current


def _set_index(index: int) -> None:
    _exchange(index)


#: What ``torch.accelerator`` calls. torch's own need a guard and an allocator that are in C++.
_ANSWERS: dict[str, Kernel] = {
    "_accelerator_getDeviceIndex": module.current_device,
    "_accelerator_setDeviceIndex": _set_index,
    "_accelerator_exchangeDevice": _exchange,
    "_accelerator_maybeExchangeDevice": _exchange,
    "_accelerator_synchronizeDevice": module.synchronize,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_emptyCache": module.empty_cache,
    "_accelerator_emptyHostCache": module.empty_cache,
    "_accelerator_getDeviceStats": module.memory_stats,
    "_accelerator_getMemoryInfo": module.mem_get_info,
    "_accelerator_resetPeakStats": module.reset_peak_memory_stats,
    "_accelerator_resetAccumulatedStats": lambda index: None,
}


@attrs.frozen
class Snapshot:
    is_on: bool
    current: int


def switch_on(device: torch.device) -> Snapshot:
    """Offer the device, with that one as the current. The result is for `restore`."""
    before = Snapshot(state.is_on, state.current)
    restore(Snapshot(is_on=True, current=state.index_of(device)))
    return before


def switch_off() -> None:
    restore(Snapshot(is_on=False, current=0))


def restore(snapshot: Snapshot) -> None:
    state.is_on = snapshot.is_on
    state.select(snapshot.current)
    torch.get_device_module.cache_clear()  # Without an argument, it gives the accelerator's.


def _either(on: Kernel, off: Kernel) -> Kernel:
    return lambda *args, **kwargs: (on if state.is_on else off)(*args, **kwargs)


def _constant(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


def register() -> None:
    # torch prefers an added device to the one that it was built for, such as CUDA, for good.
    for name in ("_accelerator_getAccelerator", "_get_accelerator"):
        own = getattr(torch._C, name)
        setattr(torch._C, name, _either(own, _constant(own())))
    for name, answer in _ANSWERS.items():
        if own := getattr(torch._C, name, None):
            # While it is off, there is no allocator for torch's memory calls to ask.
            is_probe = name == "_accelerator_isAllocatorInitialized"
            setattr(torch._C, name, _either(answer, _constant(False) if is_probe else own))
    torch.get_device_module.cache_clear()
