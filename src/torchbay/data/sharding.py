"""The arithmetic of sharing batches among ranks. A batch here may also be a list of indices.

A batch goes one way, in one `WeightedBatch`: it is counted, shared among the ranks, and weighted.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import attrs

from torchbay.core.messages import short_repr
from torchbay.errors import ContractError

T = TypeVar("T")

Indices: TypeAlias = Sequence[object]
# Any: a DataLoader does not know the type of its batches.
BatchWeight: TypeAlias = Callable[[Any], Any]


class Peers(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def all_gather(self, value: T) -> list[T]: ...


@attrs.define(init=False)
class WeightedBatch(Generic[T]):
    """A batch, and its part in an accumulation window: the batches of an optimizer step.

    It starts as the only batch of its step. The stages that say otherwise change it in place, so a
    run on one device without accumulation needs none of them.
    """

    batch: T
    #: 0 marks a filler: a batch that is repeated because this rank has none left.
    samples: int
    #: The samples' indices in the data set, where they are known.
    indices: Indices | None
    #: Each rank's samples at this time; empty until the batch has been shared.
    samples_by_rank: Sequence[int]
    #: Their sum.
    global_samples: int
    #: What the batch's loss is a mean over: its samples, or its ``batch_weight``.
    size: float
    #: The sum of the sizes in the window, over all ranks.
    window_size: float
    #: The factor for the loss. Gradients are averaged over ranks, and this makes up for that.
    weight: float
    ends_window: bool

    def __init__(self, batch: T, samples: int, indices: Indices | None = None) -> None:
        self.batch, self.indices, self.samples_by_rank = batch, indices, ()
        self.samples = self.global_samples = self.size = self.window_size = samples
        self.weight, self.ends_window = 1.0 if samples else 0.0, True

    def shared(self, samples_by_rank: Sequence[int], rank: int) -> "WeightedBatch[T]":
        """This batch beside those of the other ranks. The record is new, as a filler needs."""
        own, total = WeightedBatch(self.batch, samples_by_rank[rank]), sum(samples_by_rank)
        own.indices, own.samples_by_rank = self.indices, samples_by_rank
        own.global_samples = own.window_size = total
        own.weight = own.samples * len(samples_by_rank) / (total or 1)
        return own


def chunks(items: Iterable[T], size: int | None) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def round_robin(
    batches: Iterator[WeightedBatch[T]], rank: int, ranks: int
) -> Iterator[WeightedBatch[T]]:
    """Keep every N-th of the batches that all ranks see, so that a step holds consecutive ones."""

    def own(group: list[WeightedBatch[T]]) -> WeightedBatch[T]:
        samples = [each.samples for each in group] + [0] * (ranks - len(group))
        return group[rank if rank < len(group) else 0].shared(samples, rank)

    return batches if ranks == 1 else map(own, chunks(batches, ranks))


def sync_batch_counts(
    batches: Iterable[WeightedBatch[T]], peers: Peers, ahead: int | None
) -> Iterator[WeightedBatch[T]]:
    """Go on with this rank's batches until no rank has any. Ranks confer every `ahead` batches."""
    groups = chunks(batches, ahead)
    spare: list[WeightedBatch[T]] = []
    for is_first in itertools.chain([True], itertools.repeat(False)):
        group = next(groups, [])
        counts = peers.all_gather([each.samples for each in group])
        if not any(counts):
            return
        spare = group[-1:] or spare
        if is_first and not all(counts):  # Some rank has nothing of its own to repeat.
            lender = next(rank for rank, theirs in enumerate(counts) if theirs)
            lent = peers.all_gather(spare if peers.rank == lender else [])[lender]
            spare = spare or lent
        for at, samples in enumerate(itertools.zip_longest(*counts, fillvalue=0)):
            own = group[at] if at < len(group) else spare[0]
            yield own.shared(samples, peers.rank)
        if ahead is None:  # That was all of every rank's batches.
            return


def weigh(
    batches: Iterator[WeightedBatch[T]],
    peers: Peers,
    accumulate: int,
    batch_weight: BatchWeight | None = None,
) -> Iterator[WeightedBatch[T]]:
    """Weigh batches so that averaging gradients over ranks gives the mean over a whole window."""

    def weighted(window: list[WeightedBatch[T]]) -> list[WeightedBatch[T]]:
        window_size: float = sum(each.global_samples for each in window)
        if batch_weight is not None:
            for each in window:
                each.size = _checked_size(batch_weight(each.batch)) if each.samples else 0
            window_size = sum(peers.all_gather(sum(each.size for each in window)))
        for each in window:
            each.window_size, each.ends_window = window_size, each is window[-1]
            each.weight = each.size * peers.world_size / (window_size or 1)
        return window

    if accumulate == 1 and batch_weight is None:
        return batches
    return itertools.chain.from_iterable(map(weighted, chunks(batches, accumulate)))


def take(items: Iterator[T], samples: int, size: Callable[[T], int]) -> Iterator[T]:
    """The leading items that hold `samples` samples. The rest stay in `items`."""
    if samples <= 0:
        return
    for item in items:
        yield item
        samples -= size(item)
        if samples <= 0:
            return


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
