"""Random numbers: seeding them, saving them, and setting some aside."""

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from torchbay.accelerators.device_modules import device_module
from torchbay.accelerators.hooks import Hooks

T = TypeVar("T")

# Any: each library has a shape of its own for its state, and only it reads that.
State: TypeAlias = dict[str, Any]


def derived_seed(*parts: object) -> int:
    """A seed unrelated to that of any other parts, which ``seed + epoch`` would not be."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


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
        state = _host_state()
        kind, keys, *rest = state["numpy"]
        return state | {
            "numpy": (kind, keys.tolist(), *rest),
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
        _set_host_state(state)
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
        _seed_host(seed)
        torch.manual_seed(seed)
        if self._hooks.manual_seed:
            self._hooks.manual_seed(seed, self._device)


def with_isolated_rng(
    source: Iterable[T], seed: int, generators: Sequence[torch.Generator] = (), *, chunk: int = 1
) -> Iterator[T]:
    """Iterate with host random numbers that depend on `seed` alone, and disturb no others.

    Swapping the state takes tens of microseconds, so `chunk` items are drawn at a time.
    """
    items: Iterator[T] | None = None
    inside: tuple[State, list[torch.Tensor]] | None = None

    def capture() -> tuple[State, list[torch.Tensor]]:
        return _host_state(), [generator.get_state() for generator in generators]

    def install(host: State, others: list[torch.Tensor]) -> None:
        _set_host_state(host)
        for generator, state in zip(generators, others, strict=True):
            generator.set_state(state)

    while True:
        outside = capture()
        try:
            if items is None or inside is None:
                _seed_host(seed)
                for generator in generators:
                    generator.manual_seed(seed)
                items = iter(source)
            else:
                install(*inside)
            drawn = list(itertools.islice(items, chunk))
            inside = capture()
        finally:
            install(*outside)
        yield from drawn
        if len(drawn) < chunk:
            return


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _host_state() -> State:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }


def _set_host_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
