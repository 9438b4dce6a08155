"""A plain DataLoader with a batch sampler. Its indices are split, so a rank loads only its own."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from torchbay.data.batches import clone
from torchbay.data.dataloaders import (
    AnyDataLoader,
    Relay,
    collating,
    copy_of,
    gives_new_batches,
    index_sampler_name,
    is_plain,
    keeping_workers,
    length_of,
    load_apart,
    seed_workers,
)
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.samplers import EpochIndices, IndexBatches
from torchbay.data.sharding import Indices, Peers, Share
from torchbay.data.source import Reading, ShardConfig
from torchbay.distributed.digests import digest

B = TypeVar("B")

_SAMPLES_IN_OUTLINE = 16
#: With any other sampler, the data set's keys need not be the numbers below its length.
_WHOLE_RANGE = (SequentialSampler, RandomSampler, DistributedSampler)
_INDICES = operator.attrgetter("indices")


class IndexedSource(Generic[B]):
    def __init__(self, loader: AnyDataLoader, config: ShardConfig, is_split: bool) -> None:
        self._config, self.is_split = config, is_split
        self._indices = IndexBatches(loader, config, is_split)
        self._relay = Relay()
        is_pinned = config.pinned or loader.pin_memory
        self._collates = (is_pinned or not gives_new_batches(loader)) and is_plain(loader)
        self.loader = loader
        self._own = self._copy()
        self._head: Indices = []
        self._outline: Outline | None = None
        self._looked_at: tuple[Position, EpochIndices] | None = None

    def steps(self) -> int | None:
        return self._indices.steps()

    def look_ahead(self, start: Position) -> None:
        if self._looked_at is None or self._looked_at[0] != start:
            epoch = self._indices.from_position(start)
            self._looked_at, self._head, self._outline = (start, epoch), epoch.head, None

    def read(self, start: Position) -> Reading[B]:
        self.look_ahead(start)
        assert self._looked_at is not None
        epoch, self._looked_at = self._looked_at[1], None
        self._own = keeping_workers(self._copy(), self._own)  # set_epoch may change it.
        peers = self._config.peers
        # Any: an idle rank's batches are lists of indices until it has been lent one.
        batches: Iterator[Share[Any]] = (
            epoch.remaining if peers.rank in epoch.idle_ranks else self._load(epoch, start)
        )
        if epoch.idle_ranks:
            batches = _with_lent_batch(batches, peers, peers.rank in epoch.idle_ranks)
        return Reading(start.done, epoch.done, batches)

    def close(self) -> None:
        self._own = self._copy()

    def outline(self) -> Outline:
        if self._outline is None:
            length, head = length_of(self.loader.dataset), self._head
            indices = head[:_SAMPLES_IN_OUTLINE]
            if length and type(self.loader.sampler) in _WHOLE_RANGE and self.loader.batch_size:
                indices = range(0, length, max(1, length // _SAMPLES_IN_OUTLINE))
            # Twice, because samples that are augmented without a seed tell nothing.
            first, second = (
                digest(load_apart(self.loader, [list(indices)] if head else [], collate_fn=_as_is))
                for _ in range(2)
            )
            content = first if first == second else None
            self._outline = Outline(length, digest(head), len(head), content)
        return self._outline

    def snapshots(self, done: int, *, is_ahead: bool) -> tuple[Snapshot, ...]:
        return ()

    def _copy(self) -> AnyDataLoader:
        changes = collating(self.loader, self._config) if self._collates else {}
        return copy_of(self.loader, **changes, **{index_sampler_name(self.loader): self._relay})

    def _load(self, epoch: EpochIndices, start: Position) -> Iterator[Share[B]]:
        loader, prefetch = self._own, self._config.prefetch
        # Any: a record's indices give way to the batch that is loaded for them.
        remaining: Iterator[Share[Any]] = epoch.remaining
        # A prefetching thread must not draw random numbers, for samples or for indices.
        if prefetch is iter or not loader.num_workers or self.steps() is None:
            prefetch = iter
        else:
            remaining = iter(list(remaining))
        # Loader workers have random states of their own, which only loading again brings back.
        replayed = epoch.past if loader.num_workers else []
        to_load, to_yield = itertools.tee(remaining)
        self._relay.items = itertools.chain(replayed, map(_INDICES, to_load))
        seed_workers(loader, start.seed, start.epoch, self._config.peers.rank)
        loaded = itertools.islice(prefetch(loader), len(replayed), None)
        for batch, own in zip(loaded, to_yield, strict=False):
            own.batch = batch.batch if self._collates else batch
            yield own


def _as_is(samples: object) -> object:
    return samples


def _with_lent_batch(
    batches: Iterator[Share[B]], peers: Peers, is_idle: bool
) -> Iterator[Share[B]]:
    """Give the ranks that have no data a loaded batch to repeat."""
    lent: list[B] = []
    for each in batches:
        if not lent:
            lender = next(rank for rank, samples in enumerate(each.samples_by_rank) if samples)
            lent = peers.all_gather([each.batch] if peers.rank == lender else [])[lender]
        if is_idle:
            each.batch = clone(lent[0])
        yield each
