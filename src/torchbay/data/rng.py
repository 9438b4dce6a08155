"""The host's random numbers, Python's, NumPy's and torch's, and setting some aside for a loader."""

import hashlib
import random
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

# Any: each library has a shape of its own for its state, and only it reads that.
State: TypeAlias = dict[str, Any]
# Any: in some releases, the stubs lack these functions or give them the wrong results.
_NUMPY: Any = np.random


def derived_seed(*parts: object) -> int:
    """A seed unrelated to that of any other parts, which ``seed + epoch`` would not be."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> State:
    """As plain data, which a checkpoint can hold."""
    kind, keys, *rest = _NUMPY.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
    }


def set_host_state(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


class IsolatedRng:
    """A context whose draws depend on `seed` alone, and disturb no others.

    It can be entered again, and then goes on where it left off. `generators` are seeded and set
    aside in the same way. Reading ahead would need fewer swaps, but would change what a loader
    yields if it looks at the model or refills one tensor.
    """

    def __init__(self, seed: int, generators: Sequence[torch.Generator] = ()) -> None:
        owned = list(dict.fromkeys([torch.default_generator, *generators]))
        self._in_use, self._aside = _Saved(owned), _Saved(owned)
        self._in_use.save()
        seed_host(seed)
        for generator in generators:
            generator.manual_seed(seed)
        self._aside.save()
        self._in_use.restore()

    def swap(self, *_: object) -> None:
        """Enter the context, or leave it."""
        self._in_use.save()
        self._aside.restore()
        self._in_use, self._aside = self._aside, self._in_use

    __enter__ = __exit__ = swap


class _Saved:
    """The states of the host's generators, for one side of a swap."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators
        #: The next word that each would give, unless it holds a spare normal number.
        self._python_word: int | None = None
        self._numpy_word: int | None = None

    def save(self) -> None:
        """This advances the generators, so a `restore` must follow before any draw.

        Reading a state is slow, and one word tells whether it was used. Swapping NumPy's bit
        generator would be quick too, but would drop its spare normal number.
        """
        self._torch = [(each, each.get_state()) for each in self._generators]
        if (word := random.getrandbits(32)) != self._python_word:
            version, (*keys, position), spare = random.getstate()
            self._python = version, (*keys, position - 1), spare
            self._python_word = word if spare is None else None
        if (word := _NUMPY.get_bit_generator().random_raw()) != self._numpy_word:
            kind, words, position, has_spare, spare = _NUMPY.get_state()
            self._numpy = kind, words.tolist(), position - 1, has_spare, spare
            self._numpy_word = None if has_spare else word

    def restore(self) -> None:
        random.setstate(self._python)
        _NUMPY.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)
