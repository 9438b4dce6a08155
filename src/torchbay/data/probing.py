"""Loading a few samples only to look at them, which must leave no trace on the run."""

import io
import itertools
import pickle
import types
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from torchbay.data.batches import clone
from torchbay.data.dataloaders import (
    AnyDataLoader,
    copy_of,
    index_sampler_name,
    length_of,
    seed_workers,
)
from torchbay.data.rng import IsolatedRng

_SHARED = (Tensor, np.ndarray, type, types.FunctionType, types.ModuleType)
#: Containers are data, and so shared, if they are longer, or once so many parts have been copied.
_LONGEST_COPIED, _MOST_COPIED = 1000, 10_000


def load_apart(
    loader: AnyDataLoader, batches: Sequence[object], **changes: object
) -> Iterator[list[object]]:
    """The batches for those lists of indices, again and again, under one fixed seed."""
    # In the loader's own workers, as a data set may open its files only there.
    dataset = loader.dataset if loader.num_workers else _stand_in(loader.dataset)
    changes |= {index_sampler_name(loader): batches, "persistent_workers": False}
    twin = copy_of(loader, dataset=dataset, pin_memory=False, **changes)
    while True:
        seed_workers(twin, 0, 0, 0)
        try:
            with IsolatedRng(0):
                loaded = [clone(each) for each in twin]
        except Exception:
            if twin.dataset is loader.dataset:
                raise
            twin = copy_of(twin, dataset=loader.dataset)  # The copy may lack an open file.
        else:
            yield loaded


def _stand_in(dataset: object) -> object:
    """A copy with cursors and generators of its own, as a loader worker has, and the same data."""
    shared: list[object] = []
    parts = itertools.count()

    class Copier(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            longest = _LONGEST_COPIED if next(parts) < _MOST_COPIED else 0
            is_data = not hasattr(part, "__dict__") and (length_of(part) or 0) > longest
            # The finalizer of a copy could close or delete what the original still needs.
            if is_data or isinstance(part, _SHARED) or hasattr(type(part), "__del__"):
                shared.append(part)
                return len(shared) - 1
            return None

    class Builder(pickle.Unpickler):
        def persistent_load(self, at: int) -> object:
            return shared[at]

    try:
        Copier(file := io.BytesIO()).dump(dataset)
        return Builder(io.BytesIO(file.getvalue())).load()
    except Exception:  # noqa: BLE001 - whatever keeps it from being copied, it can still be read
        return dataset
