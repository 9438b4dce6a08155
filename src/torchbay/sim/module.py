"""The device module, which torch exposes as ``torch.sim``."""

from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import psutil
import torch

from torchbay.accelerators.sim import DEVICE_COUNT
from torchbay.sim import memory, state
from torchbay.sim.state import DeviceLike, index_of

# One sequence for each device, as on a GPU. Starting from the CPU's seed honours a
# `torch.manual_seed` that came before the import.
_generators = [torch.Generator().manual_seed(torch.initial_seed()) for _ in range(DEVICE_COUNT)]
_initialized = True  # Without it, `torch.utils.checkpoint` does not replay the device's draws.


@attrs.frozen
class DeviceProperties:
    name: str
    total_memory: int


def _generator(device: DeviceLike) -> torch.Generator:
    return _generators[index_of(device)]


def _is_in_bad_fork() -> bool:
    return False


def is_available() -> bool:
    return state.is_on


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return DEVICE_COUNT


def current_device() -> int:
    return state.current


def set_device(device: DeviceLike) -> None:
    state.select(device)


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    previous = state.select(device)
    try:
        yield
    finally:
        state.select(previous)


def synchronize(device: DeviceLike = None) -> None:
    """Only check the argument: every kernel has finished by the time it returns."""
    index_of(device)


def get_device_name(device: DeviceLike = None) -> str:
    return f"Simulated device {index_of(device)}"


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), psutil.virtual_memory().total)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in _generators:
        generator.manual_seed(seed)


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def empty_cache() -> None:
    """There is no cache: memory goes back to the host as soon as it is free."""


def memory_allocated(device: DeviceLike = None) -> int:
    return memory.usage[index_of(device)].current


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory.usage[index_of(device)].peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    usage = memory.usage[index_of(device)]
    return {
        f"{kind}_bytes.all.{moment}": count
        for kind in ("active", "allocated", "reserved")
        for moment, count in (("current", usage.current), ("peak", usage.peak))
    }


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    usage = memory.usage[index_of(device)]
    usage.peak = usage.current


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free and the total bytes, which are the host's."""
    index_of(device)
    host = psutil.virtual_memory()
    return host.available, host.total
