"""The host's random numbers: Python's, NumPy's and torch's."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Any: each library has a shape of its own for its state, and only it reads that.
State: TypeAlias = dict[str, Any]


def derived_seed(*parts: object) -> int:
    """A seed unrelated to that of any other parts, which ``seed + epoch`` would not be."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def with_isolated_rng(
    source: Iterable[T], seed: int, generators: Sequence[torch.Generator] = (), *, chunk: int = 1
) -> Iterator[T]:
    """Iterate with host random numbers that depend on `seed` alone, and disturb no others.

    Swapping the state takes tens of microseconds, so `chunk` items are drawn at a time.
    """
    items: Iterator[T] | None = None
    inside: tuple[State, list[torch.Tensor]] | None = None

    def capture() -> tuple[State, list[torch.Tensor]]:
        return host_state(), [generator.get_state() for generator in generators]

    def install(host: State, others: list[torch.Tensor]) -> None:
        set_host_state(host)
        for generator, state in zip(generators, others, strict=True):
            generator.set_state(state)

    while True:
        outside = capture()
        try:
            if items is None or inside is None:
                seed_host(seed)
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


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> State:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }


def set_host_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
