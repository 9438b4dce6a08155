"""A device in use. A hook that its backend leaves out falls back to torch's module for it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from torchbay.accelerators import device_modules
from torchbay.selection.backend import Hooks

#: A generator's own state, or a seed for one that cannot be saved.
RandomState: TypeAlias = torch.Tensor | int


@contextlib.contextmanager
def set_up(hooks: Hooks, device: torch.device) -> Iterator[Device]:
    """Select the device, and tear the backend down at the end, also if selecting fails."""
    with contextlib.ExitStack() as cleanups:
        if hooks.teardown:
            cleanups.callback(hooks.teardown)
        (hooks.setup_environment or device_modules.select)(device)
        cleanups.enter_context(device_modules.completed(device))
        yield Device(hooks, device)


def device_stats(hooks: Hooks, device: torch.device) -> dict[str, float]:
    """Empty if the device has none."""
    try:
        return dict((hooks.get_device_stats or device_modules.memory_stats)(device))
    except NotImplementedError:
        return {}


def _seeder(hooks: Hooks, device: torch.device) -> Callable[[int], object] | None:
    if hook := hooks.manual_seed:
        return lambda seed: hook(seed, device)
    own = functools.partial(device_modules.function, device.type)
    return own("manual_seed_all") or own("manual_seed")


class Device:
    """A device that has been set up, with its functions found once."""

    def __init__(self, hooks: Hooks, device: torch.device) -> None:
        self.hooks, self.torch_device = hooks, device
        self._seeder, self._last_seed = _seeder(hooks, device), torch.initial_seed()
        own = functools.partial(device_modules.for_device, device)
        self._get_state = self._bound(hooks.get_rng_state) or own("get_rng_state")
        self._set_state = self._bound(hooks.set_rng_state) or own("set_rng_state")
        if not (self._get_state and self._set_state):
            self._get_state = self._set_state = None
        #: Whether it can be seeded apart from the host.
        self.has_generator = self._seeder is not None
        #: Whether that generator cannot be saved, so that `random_state` has to seed it afresh.
        self.is_saved_by_seed = self.has_generator and self._get_state is None
        self.draws_from_host = not self.has_generator and self._get_state is None

    def synchronize(self) -> None:
        (self.hooks.synchronize or device_modules.synchronize)(self.torch_device)

    def stats(self) -> dict[str, float]:
        return device_stats(self.hooks, self.torch_device)

    def seed(self, seed: int) -> None:
        if self._seeder:
            self._last_seed = seed
            self._seeder(seed)

    def random_state(self) -> RandomState | None:
        """``None`` for a device that draws from the host's generator."""
        if self.is_saved_by_seed:
            digest = hashlib.sha256(str(self._last_seed).encode()).digest()
            self.seed(int.from_bytes(digest[:4], "big"))
            return self._last_seed
        return self._get_state() if self._get_state else None

    def set_random_state(self, state: RandomState | None) -> None:
        if isinstance(state, int):
            self.seed(state)
        elif state is not None and self._set_state:
            self._set_state(state)

    def _bound(self, hook: device_modules.Function | None) -> device_modules.Function | None:
        return None if hook is None else lambda *args: hook(*args, self.torch_device)
