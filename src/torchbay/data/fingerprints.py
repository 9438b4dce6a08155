"""Digests by which ranks can tell their data apart, of no more than is in memory already."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from torchbay.data.batches import count_samples
from torchbay.distributed.digests import digest
from torchbay.distributed.trees import leaves

_DEEPEST = 4
_MOST_ITEMS = 8
_MOST_SAMPLES = 64


def sample_digests(batch: object) -> list[str | None]:
    """A digest for each of the first samples, out of the tensors that have a row for each."""
    count = count_samples(batch)
    arrays = (each for each in leaves(batch) if isinstance(each, torch.Tensor | np.ndarray))
    columns = [each for each in arrays if _is_dense(each) and each.shape[:1] == (count,)]
    rows = range(min(count, _MOST_SAMPLES) if columns else 0)
    return [digest([each[row] for each in columns]) for row in rows]


def stored_digest(dataset: object) -> str | None:
    """Slices such as ``data[rank::ranks]`` have equal lengths and indices, but other contents.

    Only what is stored in memory is looked at: nothing is loaded, and nothing augments it.
    """
    columns = dataset.tensors if type(dataset) is TensorDataset else (dataset,)
    if not all(type(each) in (torch.Tensor, np.ndarray, list, tuple, range) for each in columns):
        return None
    return digest(list(map(_spread, columns)))


def attribute_digests(part: object, name: str, depth: int = 0) -> Iterator[tuple[str, str | None]]:
    """Digests of the names, numbers and arrays that a data set holds. No sample is loaded."""
    if isinstance(part, str | int | range | os.PathLike):
        yield name, digest(part)
    elif isinstance(part, torch.Tensor | np.ndarray) and part.ndim and _is_dense(part):
        yield name, digest(_spread(part))
    elif depth < _DEEPEST and type(part) in (list, tuple):
        yield name, digest([list(attribute_digests(each, "", depth + 1)) for each in _spread(part)])
    elif depth < _DEEPEST and type(part) is dict:  # Its order may depend on the process.
        for key in part if len(part) <= _MOST_ITEMS else ():
            if isinstance(key, str):
                yield from attribute_digests(part[key], f"{name}[{key}]", depth + 1)
    elif depth < _DEEPEST and hasattr(type(part), "__getitem__"):
        for key, each in getattr(part, "__dict__", {}).items():
            yield from attribute_digests(each, f"{name}.{key}", depth + 1)


def _spread(stored: Any) -> Any:  # Any: whatever can be sliced.
    return stored[:: max(1, len(stored) // _MOST_ITEMS)]


def _is_dense(array: object) -> bool:
    return not isinstance(array, torch.Tensor) or (
        array.layout == torch.strided and not array.is_nested
    )
