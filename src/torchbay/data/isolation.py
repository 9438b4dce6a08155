"""Host random numbers that are a loader's own, and are swapped in while it reads a batch.

The libraries' own functions take about 270 µs to swap Python's and NumPy's states in and out,
because they convert 624 words one at a time. Copying the generators' memory takes about 5 µs.
Reading ahead would spread that cost too, but would change what a generator yields if it looks at
the model or refills one tensor.
"""

import ctypes
import functools
import itertools
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from torchbay.data.rng import seed_host

T = TypeVar("T")

#: Installs a state and returns the one that it replaced. Given ``None``, it only reads.
#: Any: each library has a shape of its own for its state.
_Exchange: TypeAlias = Callable[[Any], Any]

_WORDS = 624
_NO_WORDS = [0] * _WORDS


class IsolatedRng:
    """A context whose draws depend on `seed` alone, and disturb no others.

    It can be entered again, and then goes on where it left off. `generators` are seeded and set
    aside in the same way.
    """

    def __init__(self, seed: int, generators: Sequence[torch.Generator] = ()) -> None:
        self._seed = seed
        self._generators = list({id(each): each for each in generators}.values())
        of_torch = map(_torch_exchange, [torch.default_generator, *self._generators])
        self._exchanges = [_python_exchange(), _numpy_exchange(), *of_torch]
        self._set_aside = [exchange(None) for exchange in self._exchanges]
        with self:
            self.reseed()

    def reseed(self) -> None:
        """Start again from the seed. Call it inside the context."""
        seed_host(self._seed)
        for generator in self._generators:
            generator.manual_seed(self._seed)

    def swap(self) -> None:
        """Enter the context, or leave it."""
        states = self._set_aside
        for at, exchange in enumerate(self._exchanges):
            states[at] = exchange(states[at])

    def __enter__(self) -> None:
        self.swap()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.swap()


def with_isolated_rng(source: Iterable[T], rng: IsolatedRng, *, ahead: int) -> Iterator[T]:
    """Iterate inside `rng`, drawing so many items at a time."""
    with rng:
        items = iter(source)
    while True:
        with rng:
            drawn = list(itertools.islice(items, ahead))
        yield from drawn
        if len(drawn) < ahead:
            return


def _exchange_through(read: Callable[[], Any], write: Callable[[Any], object]) -> _Exchange:
    def exchange(state: object) -> object:
        replaced = read()
        if state is not None:
            write(state)
        return replaced

    return exchange


def _torch_exchange(generator: torch.Generator) -> _Exchange:
    return _exchange_through(generator.get_state, generator.set_state)


@functools.cache
def _python_exchange() -> _Exchange:
    generator: Any = random.random.__self__  # type: ignore[attr-defined]  # The module's instance.
    *words, position = random.getstate()[1]
    expected = struct.pack(f"i{_WORDS}I", position, *words)
    start, is_cpython = object.__basicsize__, sys.implementation.name == "cpython"
    is_large_enough = is_cpython and type(generator).__basicsize__ >= start + len(expected)
    memory = _memory_if_it_holds(expected, id(generator) + start) if is_large_enough else None
    if memory is None:
        return _exchange_through(random.getstate, random.setstate)

    def exchange(state: tuple[bytes, float | None] | None) -> object:
        replaced = memory.tobytes(), generator.gauss_next
        if state is not None:
            memory[:], generator.gauss_next = state
        return replaced

    return exchange


def _numpy_exchange() -> _Exchange:
    # Any: NumPy's stubs leave these out in some releases.
    legacy: Any = np.random
    return _numpy_exchange_for(legacy.get_bit_generator())


@functools.lru_cache(maxsize=1)
def _numpy_exchange_for(generator: np.random.BitGenerator) -> _Exchange:
    legacy: Any = np.random
    memory = None
    if type(generator) is np.random.MT19937:
        twister = generator.state["state"]
        expected = struct.pack(f"{_WORDS}Ii", *twister["key"].tolist(), twister["pos"])
        memory = _memory_if_it_holds(expected, generator.ctypes.state_address)
    if memory is None:
        return _exchange_through(lambda: legacy.get_state(legacy=False), legacy.set_state)
    draw_normal, install = legacy.standard_normal, legacy.set_bit_generator

    def exchange(state: tuple[bytes, float | None] | None) -> object:
        words = memory.tobytes()
        # Normal numbers come in pairs. If a draw leaves the words alone, it was the spare one.
        normal = draw_normal()
        replaced = words, normal if memory.tobytes() == words else None
        words, spare = replaced if state is None else state
        if spare is None:
            install(generator)  # This drops any spare number.
        else:
            legacy.set_state(("MT19937", _NO_WORDS, 0, 1, spare))
        memory[:] = words
        return replaced

    return exchange


def _memory_if_it_holds(expected: bytes, address: int) -> memoryview | None:
    """A generator's memory, provided that it is laid out as we expect."""
    memory = memoryview((ctypes.c_char * len(expected)).from_address(address)).cast("B")
    return memory if memory.tobytes() == expected else None
