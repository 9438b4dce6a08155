"""The random numbers of one worker: seeding them, saving them, and setting some aside."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from torchbay.accelerators.device_modules import device_module
from torchbay.data.rng import State, derived_seed, host_state, seed_host, set_host_state
from torchbay.selection.backend import Hooks


class Randomness:
    """The random numbers of one worker: Python's, NumPy's, and torch's on host and device."""

    def __init__(self, seed: int, rank: int, device: torch.device, hooks: Hooks) -> None:
        self._seed, self._rank, self._device, self._hooks = seed, rank, device, hooks
        self._has_diverged = False

    def start(self) -> None:
        """Seed all ranks alike, so that they build the same model and split data the same way."""
        self._reseed(self._seed)

    def diverge(self) -> None:
        """Give each rank numbers of its own, once, so that their dropout masks differ."""
        if self._rank and not self._has_diverged:
            self._reseed(derived_seed(self._seed, "rank", self._rank))
        self._has_diverged = True

    def state(self) -> State:
        return host_state() | {
            "device": self._device_state(),
            "kind": self._device.type,
            "has_diverged": self._has_diverged,
        }

    def restore(self, states: Sequence[State]) -> None:
        """Take up this rank's state. A rank that the saved run lacked gets a new seed."""
        if self._rank < len(states):
            self._restore(states[self._rank])
        else:
            self._reseed(derived_seed(states[0]["torch"].tolist(), self._rank))
            self._has_diverged = True

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        """Leave no trace of what is drawn inside."""
        before = self.state()
        try:
            yield
        finally:
            self._restore(before)

    def _restore(self, state: State) -> None:
        set_host_state(state)
        self._has_diverged = state["has_diverged"]
        if state["device"] is None or state["kind"] != self._device.type:
            return
        module = device_module(self._device.type)
        if setter := self._hooks.set_rng_state or getattr(module, "set_rng_state", None):
            setter(state["device"], self._device)

    def _device_state(self) -> torch.Tensor | None:
        module = device_module(self._device.type)
        getter = self._hooks.get_rng_state or getattr(module, "get_rng_state", None)
        return getter(self._device) if getter else None

    def _reseed(self, seed: int) -> None:
        seed_host(seed)
        torch.manual_seed(seed)
        if self._hooks.manual_seed:
            self._hooks.manual_seed(seed, self._device)
