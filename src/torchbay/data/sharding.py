"""The arithmetic of sharing batches among ranks. A batch here may also be a list of indices.

A batch goes one way, in one `Share`: it is counted, shared among the ranks, and weighted.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import attrs

from torchbay.data.batches import clone
from torchbay.distributed.counts import C

T = TypeVar("T")

Indices: TypeAlias = Sequence[object]


class Peers(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def all_gather(self, value: T) -> list[T]: ...
    def gather_counts(self, own: C) -> list[C]: ...


@attrs.define(init=False)
class Share(Generic[T]):
    """A rank's batch, and its part in an accumulation window: the batches of an optimizer step.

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
    #: Why `samples` may not be what the loss is a mean over.
    doubt: str | None

    def __init__(self, batch: T, samples: int, indices: Indices | None = None) -> None:
        self.batch, self.indices, self.samples_by_rank = batch, indices, ()
        self.samples = self.global_samples = self.size = self.window_size = samples
        self.weight, self.ends_window, self.doubt = 1.0 if samples else 0.0, True, None

    def holding(self, batch: Any) -> "Share[Any]":  # Any: its type may change.
        self.batch = batch
        return self

    def shared(self, samples_by_rank: Sequence[int], rank: int) -> "Share[T]":
        """This batch beside those of the other ranks. The record is new, as a filler needs."""
        own, total = Share(self.batch, samples_by_rank[rank]), sum(samples_by_rank)
        own.indices, own.samples_by_rank, own.doubt = self.indices, samples_by_rank, self.doubt
        own.global_samples = own.window_size = total
        own.weight = own.samples * len(samples_by_rank) / (total or 1)
        return own


def chunks(items: Iterable[T], size: int | None) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def round_robin(batches: Iterator[Share[T]], rank: int, ranks: int) -> Iterator[Share[T]]:
    """Keep every N-th of the batches that all ranks see, so that a step holds consecutive ones."""

    def own(group: list[Share[T]]) -> Share[T]:
        samples = [each.samples for each in group] + [0] * (ranks - len(group))
        return group[rank if rank < len(group) else 0].shared(samples, rank)

    return batches if ranks == 1 else map(own, chunks(batches, ranks))


def sync_batch_counts(
    batches: Iterable[Share[T]], peers: Peers, ahead: int | None
) -> Iterator[Share[T]]:
    """Go on with this rank's batches until no rank has any. Ranks confer every `ahead` batches."""
    groups = chunks(batches, ahead)
    spare: list[Share[T]] = []
    for is_first in itertools.chain([True], itertools.repeat(False)):
        group = next(groups, [])
        counts = peers.gather_counts([each.samples for each in group])
        if not any(counts):
            return
        if group and not spare:  # A copy, because the step may edit the batch.
            spare = [Share(clone(group[0].batch), group[0].samples, group[0].indices)]
        if is_first and not all(counts):  # Some rank has nothing of its own to repeat.
            lender = next(rank for rank, theirs in enumerate(counts) if theirs)
            lent = peers.all_gather(spare if peers.rank == lender else [])[lender]
            spare = spare or lent
        for at, samples in enumerate(itertools.zip_longest(*counts, fillvalue=0)):
            own = (
                group[at] if at < len(group) else Share(clone(spare[0].batch), 0, spare[0].indices)
            )
            yield own.shared(samples, peers.rank)
        if ahead is None:  # That was all of every rank's batches.
            return


def take(items: Iterator[T], samples: int, size: Callable[[T], int]) -> Iterator[T]:
    """The leading items that hold `samples` samples. The rest stay in `items`."""
    if samples <= 0:
        return
    for item in items:
        yield item
        samples -= size(item)
        if samples <= 0:
            return
