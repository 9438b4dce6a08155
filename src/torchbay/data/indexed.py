"""A plain DataLoader with a batch sampler. Its indices are split, so a rank loads only its own."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import default_collate

from torchbay.data.buffers import safe_to_hold
from torchbay.data.dataloaders import (
    AnyDataLoader,
    Relay,
    collating,
    copy_of,
    index_sampler_name,
    is_plain,
    keeping_workers,
    seed_workers,
)
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.samplers import EpochIndices, IndexBatches
from torchbay.data.sharding import Peers, WeightedBatch
from torchbay.data.source import Reading, ShardConfig

B = TypeVar("B")

_INDICES = operator.attrgetter("indices")


class IndexedSource(Generic[B]):
    def __init__(self, loader: AnyDataLoader, config: ShardConfig, is_split: bool) -> None:
        self._config, self.is_split = config, is_split
        self._indices = IndexBatches(loader, config, is_split)
        self._relay = Relay()
        self._pins = (config.pinned or loader.pin_memory) and is_plain(loader)
        self._given = loader
        self._loader = self._copy()
        self.outline = Outline()

    def steps(self) -> int | None:
        return self._indices.steps()

    def read(self, start: Position) -> Reading[B]:
        epoch = self._indices.from_position(start)
        self._loader = keeping_workers(self._copy(), self._loader)  # set_epoch may change it.
        self.outline = epoch.outline
        peers = self._config.peers
        # Any: an idle rank's batches are lists of indices until it has been lent one.
        batches: Iterator[WeightedBatch[Any]] = (
            epoch.remaining if peers.rank in epoch.idle_ranks else self._load(epoch, start)
        )
        loader, config = self._loader, self._config
        if not loader.num_workers and loader.collate_fn is not default_collate:
            batches = safe_to_hold(batches, config.accumulate)
        if epoch.idle_ranks:
            batches = _with_lent_batch(batches, peers, peers.rank in epoch.idle_ranks)
        return Reading(start.done, epoch.done, batches)

    def snapshots(self, done: int, *, is_mid_window: bool) -> tuple[Snapshot, ...]:
        return ()

    def _copy(self) -> AnyDataLoader:
        changes = collating(self._given, self._config) if self._pins else {}
        return copy_of(self._given, **changes, **{index_sampler_name(self._given): self._relay})

    def _load(self, epoch: EpochIndices, start: Position) -> Iterator[WeightedBatch[B]]:
        loader, prefetch = self._loader, self._config.prefetch
        # Any: a record's indices give way to the batch that is loaded for them.
        remaining: Iterator[WeightedBatch[Any]] = epoch.remaining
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
            own.batch = batch.batch if self._pins else batch
            yield own


def _with_lent_batch(
    batches: Iterator[WeightedBatch[B]], peers: Peers, is_idle: bool
) -> Iterator[WeightedBatch[B]]:
    """Give the ranks that have no data a loaded batch to repeat."""
    lent: list[B] = []
    for each in batches:
        if not lent:
            lender = next(rank for rank, samples in enumerate(each.samples_by_rank) if samples)
            lent = peers.all_gather([each.batch] if peers.rank == lender else [])[lender]
        if is_idle:
            each.batch = lent[0]
        yield each
