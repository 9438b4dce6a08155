"""Holding several batches of a loader that refills one buffer for each."""

import itertools
import sys
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from torchbay.data.batches import clone
from torchbay.data.sharding import WeightedBatch
from torchbay.distributed.trees import leaves

B = TypeVar("B")


def safe_to_hold(batches: Iterator[WeightedBatch[B]], count: int) -> Iterator[WeightedBatch[B]]:
    """The batches, of which `count` at a time keep their values while the next ones are read."""
    return batches if count == 1 else _copied_if_reused(batches, count)


def _copied_if_reused(
    batches: Iterator[WeightedBatch[B]], count: int
) -> Iterator[WeightedBatch[B]]:
    """Copy the first batches, and the rest only if those have shared any memory."""
    originals: list[B] = []  # Kept alive, so that no address comes again by chance.
    seen: set[int] = set()
    is_reused = False
    for each in itertools.islice(batches, min(count + 1, sys.maxsize)):
        originals.append(each.batch)
        addresses = set(map(_address, [each.batch, *filter(_is_array, leaves(each.batch))]))
        is_reused |= not seen.isdisjoint(addresses)
        seen |= addresses
        each.batch = clone(each.batch)
        yield each
    originals.clear()
    for each in batches:
        if is_reused:
            each.batch = clone(each.batch)
        yield each


def _is_array(part: object) -> bool:
    return isinstance(part, Tensor | np.ndarray)


def _address(part: object) -> int:
    try:
        if isinstance(part, Tensor):
            return part.data_ptr()
    except RuntimeError:  # It has no storage of its own, as a sparse one.
        pass
    return part.ctypes.data if isinstance(part, np.ndarray) else id(part)
