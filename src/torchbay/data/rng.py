"""The host's random numbers: Python's, NumPy's and torch's."""

import hashlib
import random
from typing import Any, TypeAlias

import numpy as np
import torch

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
