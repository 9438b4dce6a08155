"""The device module, which torch exposes as `torch.sim`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .traits import ACTIVE

KIND = "sim"

DeviceLike = torch.device | str | int | None

# One stream a device, as on a GPU. Starting from the CPU's seed honours a `torch.manual_seed`
# that came before the import.
_generators = [torch.Generator().manual_seed(torch.initial_seed()) for _ in range(2)]
_current = 0
_initialized = True  # without it, `torch.utils.checkpoint` does not replay the device's stream


def _index(device: DeviceLike) -> int:
    """Return the index that `device` names; without one, it means the current device."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != KIND:
            raise ValueError(f"Expected a {KIND} device, but got {device}")
        device = device.index
    if device is None:
        return _current
    if not 0 <= device < len(_generators):
        raise RuntimeError(f"Invalid device index {device}: {KIND} has {len(_generators)} devices")
    return device


def _generator(device: DeviceLike) -> torch.Generator:
    return _generators[_index(device)]


def _is_in_bad_fork() -> bool:
    return False


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return len(_generators)


def current_device() -> int:
    return _current


def set_device(device: DeviceLike) -> None:
    global _current
    _current = _index(device)


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    previous = _current
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def synchronize(device: DeviceLike = None) -> None:
    """Only check the argument: every kernel has finished by the time it returns."""
    _index(device)


def empty_cache() -> None:
    """There is no cache: memory goes back to the host as soon as it is free."""


def manual_seed_all(seed: int) -> None:
    for generator in _generators:
        generator.manual_seed(seed)


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


if "bare_module" in ACTIVE:
    del is_available, device_count, current_device
if "no_fork_probe" in ACTIVE:
    del _is_in_bad_fork
if "no_rng_state" in ACTIVE:
    del get_rng_state, set_rng_state
if "bare_rng_state" in ACTIVE:

    def get_rng_state() -> torch.Tensor:
        return _generator(None).get_state()

    def set_rng_state(state: torch.Tensor) -> None:
        _generator(None).set_state(state)


if "bound_seeder" in ACTIVE:
    generator = _generators[1] = _generators[0]
    manual_seed_all = generator.manual_seed
if "class_constants" in ACTIVE:

    class Architecture:
        def __init__(self, generation: int) -> None:
            self.generation = generation

    Architecture.NEWEST = Architecture(2)
