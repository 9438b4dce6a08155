"""How much each batch counts in its optimizer step, and noticing where that is not known."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import numpy as np
import torch
from torch import Tensor

from torchbay.core.messages import short_repr
from torchbay.data.sharding import Peers, Share, chunks
from torchbay.distributed.trees import leaves
from torchbay.errors import ContractError, MisconfigurationException

T = TypeVar("T")

# Any: a DataLoader does not know the type of its batches.
BatchWeight: TypeAlias = Callable[[Any], Any]

#: The label that torch's losses leave out by default.
_IGNORED = -100
_LABEL_TYPES = (torch.int64, torch.int32)


@attrs.frozen
class WeightedBatch(Generic[T]):
    """A batch with its own figures, so that it can be read ahead or used again."""

    #: The batch, on the device.
    batch: T
    #: Its number of samples, or 0 if it is repeated because this rank has none left.
    samples: int
    #: Whether the optimizer should step after it.
    should_step: bool
    #: Its indices in the data set; ``None`` for a stream, a list or a subclass.
    indices: Sequence[object] | None
    _weight: float
    _doubt: str | None = attrs.field(repr=False)

    @property
    def weight(self) -> float:
        """Its weight, for `Worker.backward`.

        It makes the gradient a mean over the samples of all ranks in the optimizer step, or over
        what ``batch_weight`` counts. It is 0 for a repeated batch. Where batches are combined and
        seem to need a ``batch_weight``, reading it raises an error.
        """
        if self._doubt:
            raise MisconfigurationException(self._doubt)
        return self._weight


def weigh(
    batches: Iterator[Share[T]],
    peers: Peers,
    accumulate: int,
    batch_weight: BatchWeight | None = None,
) -> Iterator[Share[T]]:
    """Weigh batches so that averaging gradients over ranks gives the mean over a whole window."""

    def weighted(window: list[Share[T]]) -> list[Share[T]]:
        window_size: float = sum(each.global_samples for each in window)
        if batch_weight is not None:
            for each in window:
                each.size = _checked_size(batch_weight(each.batch)) if each.samples else 0
            window_size = sum(peers.gather_counts(sum(each.size for each in window)))
        for each in window:
            each.window_size, each.ends_window = window_size, each is window[-1]
            each.weight = each.size * peers.world_size / (window_size or 1)
        return window

    if accumulate == 1 and batch_weight is None:
        return batches
    return itertools.chain.from_iterable(map(weighted, chunks(batches, accumulate)))


class LabelCheck:
    """A loss that skips labels is a mean over the others, which samples need not have equally."""

    def __init__(self) -> None:
        #: For each tensor of labels, by its place in the batch: those that count in a sample.
        self._counted: dict[int, int] = {}
        self._has_skipped: set[int] = set()

    def doubt(self, batch: Any) -> str | None:  # Any: its exact type is tested, which is fastest.
        kind = type(batch)
        for place, part in enumerate(batch if kind is tuple or kind is list else leaves(batch)):
            if type(part) is not Tensor:
                if kind is tuple or kind is list:
                    return self.doubt({"batch": batch})
                if not (isinstance(part, np.ndarray) and part.dtype.kind == "i"):
                    continue
                part = torch.from_numpy(part.copy())
            # Reading labels back from a device would stall it, so those are read only at first.
            is_readable = part.is_cpu or place not in self._counted or place in self._has_skipped
            if part.dtype in _LABEL_TYPES and is_readable and not self._is_even(place, part):
                return (
                    f"A batch has labels of {_IGNORED}, so its loss is a mean over the other "
                    "labels and not over its samples. Say what it is a mean over, as in "
                    f"batch_weight=lambda batch: (batch['labels'] != {_IGNORED}).sum()."
                )
        return None

    def _is_even(self, place: int, labels: Tensor) -> bool:
        if labels.layout != torch.strided or labels.is_nested or labels.is_meta:
            return True
        is_settled = place in self._counted and place not in self._has_skipped
        if is_settled and labels.ndim == 1 and _IGNORED not in labels.tolist():
            return True  # As below, but this runs on every step.
        values = labels.numpy(force=True)
        if not (values.size and values.ndim):
            return True
        counts = {values.size // len(values)}
        if values.flat[values.argmin()] == _IGNORED:
            rows = values.reshape(len(values), -1)
            if (rows[rows < 0] == _IGNORED).all():  # Other negative numbers would make it data.
                counts = set((rows >= 0).sum(1).tolist())
                self._has_skipped.add(place)
        counts.add(self._counted.setdefault(place, min(counts)))
        return len(counts) == 1 or place not in self._has_skipped


def miscount(batch: object, samples: int, expected: int | None) -> str | None:
    """For a first batch that counts by its first tensor, which may not have a row for each."""
    arrays = [each for each in leaves(batch) if isinstance(each, Tensor | np.ndarray)]
    others = [len(each) for each in arrays if each.ndim][1:]
    if expected not in (None, samples):
        contrary = f"the loader has batch_size={expected}"
    elif expected is None and others and samples not in others:
        contrary = f"its other tensors have the lengths {short_repr(others)}"
    else:
        return None
    return (
        f"The first batch would count as {samples} samples, by the length of its first tensor, but "
        f"{contrary}. Pass a batch_weight that returns the number of items that the loss is a mean "
        "over."
    )


def require_batch_weight(given: object) -> None:
    if given is not None and not callable(given):
        raise ContractError(
            f"batch_weight={short_repr(given)}: this must be a function of the batch, as in "
            "lambda batch: batch['attention_mask'].sum()."
        )


def _checked_size(given: Any) -> float:
    shape = tuple(getattr(given, "shape", ()))
    is_number = hasattr(given, "__float__") and math.prod(shape) == 1
    size = float(given.item() if shape else given) if is_number else math.nan
    if not 0 <= size < math.inf:
        shown = f"a value of shape {shape}" if shape and not is_number else short_repr(given)
        raise ContractError(
            f"batch_weight returned {shown}, but it must return one finite number that is not "
            "negative. Return the number of items that the loss averages over, such as tokens."
        )
    return size
