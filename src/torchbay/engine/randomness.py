"""The random numbers of one worker: seeding them, saving them, and setting some aside."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from torchbay.data.rng import State, derived_seed, host_state, seed_host, set_host_state
from torchbay.selection.device import Device


class Randomness:
    """The random numbers of one worker: Python's, NumPy's, and torch's on host and device."""

    def __init__(self, seed: int, rank: int, device: Device) -> None:
        self._seed, self._rank, self._device = seed, rank, device
        self._kind, self._has_diverged = device.torch_device.type, False
        self.mark_step = self._mark_and_seed if device.is_saved_by_seed else device.hooks.mark_step

    def start(self) -> None:
        """Seed all ranks alike, so that they build the same model and split data the same way."""
        self._reseed(self._seed)

    def diverge(self) -> None:
        """Give each rank numbers of its own, once, so that their dropout masks differ."""
        if self._rank and not self._has_diverged:
            self._reseed(derived_seed(self._seed, "rank", self._rank))
        self._has_diverged = True

    def state(self) -> State:
        own = {"device": self._device.random_state(), "kind": self._kind}
        return host_state() | own | {"has_diverged": self._has_diverged}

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
        if state["kind"] == self._kind:
            self._device.set_random_state(state["device"])

    def _mark_and_seed(self) -> None:
        """Saving seeds this device. So does each batch, or saves would change a run's numbers."""
        if mark_step := self._device.hooks.mark_step:
            mark_step()
        self._device.seed(int(torch.randint(2**31, (), device="cpu")))

    def _reseed(self, seed: int) -> None:
        seed_host(seed)
        torch.manual_seed(seed)
        self._device.seed(seed)
