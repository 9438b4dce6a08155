"""A plain DataLoader with a batch sampler. Its indices are split, so a rank loads only its own."""

import itertools
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torchbay.data.config import ShardConfig
from torchbay.data.dataloaders import (
    AnyDataLoader,
    Relay,
    collating,
    copy_of,
    index_sampler_name,
    is_plain,
    seed_workers,
)
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.samplers import EpochIndices, IndexBatches
from torchbay.data.sharding import Peers, RankBatch
from torchbay.data.source import Reading

B = TypeVar("B")


class IndexedSource(Generic[B]):
    def __init__(self, loader: AnyDataLoader, config: ShardConfig, is_split: bool) -> None:
        self._config, self.is_split = config, is_split
        self._indices = IndexBatches(loader, config, is_split)
        self._relay = Relay()
        self._pins = (config.pinned or loader.pin_memory) and is_plain(loader)
        changes = collating(loader, config) if self._pins else {}
        self._loader = copy_of(loader, **changes, **{index_sampler_name(loader): self._relay})
        self.outline = Outline()

    def steps(self) -> int | None:
        return self._indices.steps()

    def read(self, start: Position) -> Reading[B]:
        epoch = self._indices.from_position(start)
        self.outline = epoch.outline
        peers = self._config.peers
        # Any: an idle rank's batches are lists of indices until it has been lent one.
        batches: Iterator[RankBatch[Any]] = (
            epoch.remaining if peers.rank in epoch.idle_ranks else self._load(epoch, start)
        )
        if epoch.idle_ranks:
            batches = _with_lent_batch(batches, peers, peers.rank in epoch.idle_ranks)
        return Reading(start.done, epoch.done, batches)

    def snapshots(self, done: int, *, is_mid_window: bool) -> tuple[Snapshot, ...]:
        return ()

    def _load(self, epoch: EpochIndices, start: Position) -> Iterator[RankBatch[B]]:
        loader, prefetch, remaining = self._loader, self._config.prefetch, epoch.remaining
        # A prefetching thread must not draw random numbers, for samples or for indices.
        if prefetch is iter or not loader.num_workers or self.steps() is None:
            prefetch = iter
        else:
            remaining = iter(list(remaining))
        # Loader workers have random states of their own, which only loading again brings back.
        replayed = epoch.past if loader.num_workers else []
        to_load, to_yield = itertools.tee(remaining)
        self._relay.items = itertools.chain(replayed, (each.batch for each in to_load))
        seed_workers(loader, start.seed, start.epoch, self._config.peers.rank)
        loaded = itertools.islice(prefetch(loader), len(replayed), None)
        for batch, own in zip(loaded, to_yield, strict=False):
            yield RankBatch(batch.batch if self._pins else batch, own.samples_by_rank, own.indices)


def _with_lent_batch(
    batches: Iterator[RankBatch[B]], peers: Peers, is_idle: bool
) -> Iterator[RankBatch[B]]:
    """Give the ranks that have no data a loaded batch to repeat."""
    lent: list[B] = []
    for each in batches:
        if not lent:
            lender = next(rank for rank, samples in enumerate(each.samples_by_rank) if samples)
            lent = peers.all_gather([each.batch] if peers.rank == lender else [])[lender]
        yield RankBatch(lent[0], each.samples_by_rank, each.indices) if is_idle else each
