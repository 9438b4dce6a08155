"""The arithmetic of sharing batches among ranks. A batch here may also be a list of indices.

A batch goes one way: `CountedBatch`, then `RankBatch`, then `WeightedBatch`. One of each is made
on every step, and frozen classes are slower to make, so these are not frozen.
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


@attrs.define
class CountedBatch(Generic[T]):
    batch: T
    samples: int
    #: The samples' indices in the data set, where they are known.
    indices: Indices | None = None


@attrs.define
class RankBatch(Generic[T]):
    """This rank's batch, out of those that all ranks have at one time."""

    batch: T
    #: Each rank's number of samples. 0 marks a filler: a batch that is repeated for want of one.
    samples_by_rank: Sequence[int]
    indices: Indices | None


@attrs.define
class WeightedBatch(Generic[T]):
    """A `RankBatch` with its part in an accumulation window: the batches of an optimizer step."""

    batch: T
    samples: int
    indices: Indices | None
    #: The samples that all ranks together have at this time.
    global_samples: int
    #: What the batch's loss is a mean over: its samples, or its ``batch_weight``.
    size: float
    #: The sum of the sizes in the window, over all ranks.
    window_size: float
    #: The factor for the loss. Gradients are averaged over ranks, and this makes up for that.
    weight: float
    ends_window: bool


def chunks(items: Iterable[T], size: int | None) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def round_robin(
    batches: Iterable[CountedBatch[T]], rank: int, ranks: int
) -> Iterator[RankBatch[T]]:
    """Keep every N-th of the batches that all ranks see, so that a step holds consecutive ones."""
    if ranks == 1:
        for own in batches:
            yield RankBatch(own.batch, (own.samples,), own.indices)
        return
    for group in chunks(batches, ranks):
        samples = [each.samples for each in group] + [0] * (ranks - len(group))
        own = group[rank if rank < len(group) else 0]
        yield RankBatch(own.batch, samples, own.indices)


def sync_batch_counts(
    batches: Iterable[CountedBatch[T]], peers: Peers, ahead: int | None
) -> Iterator[RankBatch[T]]:
    """Go on with this rank's batches until no rank has any. Ranks confer every `ahead` batches."""
    groups = chunks(batches, ahead)
    spare: list[CountedBatch[T]] = []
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
            yield RankBatch(own.batch, samples, own.indices)
        if ahead is None:  # That was all of every rank's batches.
            return


def weigh(
    batches: Iterable[RankBatch[T]],
    peers: Peers,
    accumulate: int,
    batch_weight: BatchWeight | None = None,
) -> Iterator[WeightedBatch[T]]:
    """Weigh batches so that averaging gradients over ranks gives the mean over a whole window."""
    rank, ranks = peers.rank, peers.world_size
    if accumulate == 1 and batch_weight is None:  # The same as below, but this runs on each step.
        for each in batches:
            own, total = each.samples_by_rank[rank], sum(each.samples_by_rank)
            weight = own * ranks / (total or 1)
            yield WeightedBatch(each.batch, own, each.indices, total, own, total, weight, True)
        return
    for window in chunks(batches, accumulate):
        sizes: list[float] = [each.samples_by_rank[rank] for each in window]
        window_size: float = sum(sum(each.samples_by_rank) for each in window)
        if batch_weight is not None:
            sizes = [
                _checked_size(batch_weight(each.batch)) if each.samples_by_rank[rank] else 0
                for each in window
            ]
            window_size = sum(peers.all_gather(sum(sizes)))
        for at, (each, size) in enumerate(zip(window, sizes, strict=True), start=1):
            yield WeightedBatch(
                batch=each.batch,
                samples=each.samples_by_rank[rank],
                indices=each.indices,
                global_samples=sum(each.samples_by_rank),
                size=size,
                window_size=window_size,
                weight=size * ranks / (window_size or 1),
                ends_window=at == len(window),
            )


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
            "negative. Return what the loss is a mean over, such as the count of tokens."
        )
    return size
