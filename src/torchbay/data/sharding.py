"""The arithmetic of sharing batches among ranks. An item is a batch, or a batch's indices."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias, TypeVar

T = TypeVar("T")
V = TypeVar("V")

#: An item and its number of samples.
CountedBatch: TypeAlias = tuple[T, int]
#: This rank's item for one step, and every rank's number of samples. 0 marks a repeated item.
RankBatch: TypeAlias = tuple[T, Sequence[int]]
#: An item, its samples, its weight, whether it ends a window, and all ranks' samples in the step.
WeightedBatch: TypeAlias = tuple[T, int, float, bool, int]


class Peers(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def all_gather(self, value: V) -> list[V]: ...


def chunks(items: Iterable[T], size: int | None) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def round_robin(items: Iterable[CountedBatch[T]], rank: int, ranks: int) -> Iterator[RankBatch[T]]:
    """Hand out in rotation items that all ranks see, so that a step holds consecutive ones."""
    if ranks == 1:
        for item, count in items:
            yield item, (count,)
        return
    for hand in chunks(items, ranks):
        counts = [count for _, count in hand] + [0] * (ranks - len(hand))
        yield hand[rank if rank < len(hand) else 0][0], counts


def sync_batch_counts(
    items: Iterable[CountedBatch[T]], peers: Peers, ahead: int | None
) -> Iterator[RankBatch[T]]:
    """Go on with this rank's items until no rank has any. Ranks confer every `ahead` items."""
    if peers.world_size == 1:
        yield from round_robin(items, 0, 1)
        return
    hands = chunks(items, ahead)
    spare: list[T] = []
    for is_first in itertools.chain([True], itertools.repeat(False)):
        hand = next(hands, [])
        counts = peers.all_gather([count for _, count in hand])
        if not any(counts):
            return
        spare = [hand[-1][0]] if hand else spare
        if is_first and not all(counts):  # Some rank has nothing of its own to repeat.
            lender = next(rank for rank, theirs in enumerate(counts) if theirs)
            spare = peers.all_gather(spare if peers.rank == lender else [])[lender]
        for at, step_counts in enumerate(itertools.zip_longest(*counts, fillvalue=0)):
            yield hand[at][0] if at < len(hand) else spare[0], step_counts
        if ahead is None:  # That was all of every rank's items.
            return


def weigh(turns: Iterable[RankBatch[T]], rank: int, accumulate: int) -> Iterator[WeightedBatch[T]]:
    """Weigh items so that averaging gradients over ranks gives the mean over a window's samples."""
    if accumulate == 1:
        for item, counts in turns:
            total = sum(counts)
            yield item, counts[rank], counts[rank] * len(counts) / (total or 1), True, total
        return
    for window in chunks(turns, accumulate):
        total = sum(sum(counts) for _, counts in window) or 1
        for at, (item, counts) in enumerate(window, start=1):
            weight = counts[rank] * len(counts) / total
            yield item, counts[rank], weight, at == len(window), sum(counts)


def take(items: Iterator[T], samples: int, size: Callable[[T], int]) -> Iterator[T]:
    """The leading items that hold `samples` samples. The rest stay in `items`."""
    if samples <= 0:
        return
    for item in items:
        yield item
        samples -= size(item)
        if samples <= 0:
            return
