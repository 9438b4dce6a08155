"""The host's random numbers, Python's, NumPy's and torch's, and setting some aside for a loader."""

import ctypes
import functools
import hashlib
import itertools
import operator
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

T = TypeVar("T")


# Any: each library has a shape of its own for its state, and only it reads that.
State: TypeAlias = dict[str, Any]


def derived_seed(*parts: object) -> int:
    """A seed unrelated to that of any other parts, which ``seed + epoch`` would not be."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> State:
    """As plain data, which a checkpoint can hold."""
    numpy_state: Any = np.random.get_state()
    kind, keys, *rest = numpy_state
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
    }


def set_host_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


_WORDS = 624
_NO_WORDS = [0] * _WORDS

# Any, twice: the stubs lack Python's hidden instance, and in some releases NumPy's functions.
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random


class IsolatedRng:
    """A context whose draws depend on `seed` alone, and disturb no others.

    It can be entered again, and then goes on where it left off. `generators` are seeded and set
    aside in the same way.
    """

    def __init__(self, seed: int, generators: Sequence[torch.Generator] = ()) -> None:
        self._seed = seed
        self._generators = list(dict.fromkeys([torch.default_generator, *generators]))
        #: Enters the context, or leaves it.
        self.swap: Callable[[], object] = _swapping(self._generators).__next__
        self.swap()
        self.reseed()
        self.swap()

    def reseed(self) -> None:
        """Start again from the seed. Call it inside the context."""
        seed_host(self._seed)
        for generator in self._generators:
            generator.manual_seed(self._seed)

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


def _swapping(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Each step exchanges the states in use for those that were set aside, at first a copy."""
    bits = _NUMPY.get_bit_generator()
    python, numpy, default = _python_memory(), _numpy_memory(bits), _torch_memory()
    if python is None or numpy is None:
        return _swapping_by_api(generators)
    if default is None:  # An empty stand-in; torch's functions are the least slow.
        return _swapping_in_memory(generators, python, numpy, memoryview(bytearray()), bits)
    return _swapping_in_memory(generators[1:], python, numpy, default, bits)


def _swapping_by_api(generators: Sequence[torch.Generator]) -> Iterator[None]:
    aside = host_state(), [each.get_state() for each in generators]
    while True:
        (host, states), aside = aside, (host_state(), [each.get_state() for each in generators])
        set_host_state(host)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        yield


def _swapping_in_memory(
    others: Sequence[torch.Generator],
    python: memoryview,
    numpy: memoryview,
    default: memoryview,
    bits: object,
) -> Iterator[None]:
    """It runs twice for each batch, so its state is in local names and it allocates nothing.

    Each generator has two buffers: one for the state in use, and one for that set aside.
    """
    others_aside = {each: each.get_state() for each in others}
    default_own, default_aside = (memoryview(bytearray(default)) for _ in range(2))
    python_own, python_aside = (memoryview(bytearray(python)) for _ in range(2))
    numpy_own, numpy_aside = bytearray(numpy), bytearray(numpy)
    gauss_aside, whole = _PYTHON.gauss_next, slice(None)
    spare_aside, may_have_spare = None, True
    while True:
        if others_aside:
            for generator, state in others_aside.items():
                others_aside[generator] = generator.get_state()
                generator.set_state(state)
        default_own[whole] = default
        default[whole] = default_aside
        default_own, default_aside = default_aside, default_own
        python_own[whole] = python
        python[whole] = python_aside
        python_own, python_aside = python_aside, python_own
        gauss_aside, _PYTHON.gauss_next = _PYTHON.gauss_next, gauss_aside

        spare = None
        if may_have_spare or numpy_own != numpy:
            numpy_own[whole] = numpy
            # Normal numbers come in pairs. If a draw leaves the words alone, it was the spare one.
            normal = _NUMPY.standard_normal()
            spare = normal if numpy_own == numpy else None
            _NUMPY.set_bit_generator(bits)  # This drops any spare number.
        if may_have_spare := spare_aside is not None:
            _NUMPY.set_state(("MT19937", _NO_WORDS, 0, 1, spare_aside))
        numpy[whole] = numpy_aside
        numpy_own, numpy_aside, spare_aside = numpy_aside, numpy_own, spare
        yield


@functools.cache
def _python_memory() -> memoryview | None:
    *words, position = random.getstate()[1]
    expected, start = struct.pack(f"i{_WORDS}I", position, *words), object.__basicsize__
    if sys.implementation.name != "cpython" or type(_PYTHON).__basicsize__ < start + len(expected):
        return None
    return _memory_if_it_holds(expected, id(_PYTHON) + start)


@functools.lru_cache(maxsize=1)
def _numpy_memory(bits: np.random.BitGenerator) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    twister = bits.state["state"]
    expected = struct.pack(f"{_WORDS}Ii", *twister["key"].tolist(), twister["pos"])
    return _memory_if_it_holds(expected, bits.ctypes.state_address)


@functools.cache
def _torch_memory() -> memoryview | None:
    """That of the default generator, if one that was given a known state holds it as we expect."""
    probe, seed, words = torch.Generator(), 0x0123456789ABCDEF, range(1, _WORDS + 1)
    # The seed, the words left, whether it is seeded, the next word's place, and the words. Then
    # come two spare normal numbers, a double and a float, each with a flag that it is there.
    state = struct.pack(f"QiiQ{_WORDS}Qdddi4xf?3x", seed, 5, 1, 7, *words, 0, 0.25, 0, 1, 0.5, True)
    layout = struct.Struct(f"Qi?I{_WORDS}I4xf?d?")
    try:
        probe.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        address, default = map(operator.attrgetter("_cdata"), (probe, torch.default_generator))
    except (RuntimeError, AttributeError):
        return None
    start = ctypes.string_at(address, _WORDS).find(struct.pack("Q", seed))
    wanted = (seed, 5, True, 7, *words, 0.5, True, 0.25, True)
    if start < 0 or layout.unpack(ctypes.string_at(address + start, layout.size)) != wanted:
        return None
    return _memory(default + start, layout.size)


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _memory_if_it_holds(expected: bytes, address: int) -> memoryview | None:
    """A generator's memory, provided that it is laid out as we expect."""
    memory = _memory(address, len(expected))
    return memory if memory.tobytes() == expected else None
