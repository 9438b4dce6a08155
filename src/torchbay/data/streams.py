"""Any loader whose batches have to be read to be counted: streams, lists and subclasses."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from torch.utils.data import DataLoader

from torchbay.core.messages import warn
from torchbay.data.batches import count_samples
from torchbay.data.comparison import BATCHES_COMPARED, REMEDY, are_alike, is_indexed_split
from torchbay.data.dataloaders import is_indexed, length_of, yields_what_it_collates
from torchbay.data.indexed import IndexedSource
from torchbay.data.joining import join_batches
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.readers import Reader
from torchbay.data.sharding import (
    WeightedBatch,
    chunks,
    round_robin,
    sync_batch_counts,
    take,
)
from torchbay.data.source import Reading, ShardConfig
from torchbay.distributed.digests import digest

B = TypeVar("B")


class StreamSource(Generic[B]):
    """Unless the data is split already, every rank reads all batches and keeps its own."""

    def __init__(
        self,
        loader: Iterable[B],
        config: ShardConfig,
        renew: Callable[[Position], Iterable[B]] | None = None,
    ) -> None:
        """`renew` gives the loader for each epoch, if one pass uses it up."""
        self._loader, self._config, self._renew = loader, config, renew
        self._reader = Reader(loader, config)
        self.is_split = _is_split_without_reading(loader, config)
        self._steps = self._count_steps()
        self.outline = Outline()
        #: The latest state of the loader from which the pass can be resumed.
        self._snapshot: Snapshot | None = None
        self._has_compared = False
        self._list_length = 0

    def steps(self) -> int | None:
        return self._steps

    def read(self, start: Position) -> Reading[B]:
        config, peers = self._config, self._config.peers
        if (
            start.method.draws_indices
            and is_indexed(self._loader)
            and self._loader.batch_sampler is not None
        ):
            return IndexedSource[B](self._loader, config, bool(self.is_split)).read(start)
        saved = self._saved_snapshot(start)
        self._snapshot = saved or self._between_epochs()
        if self._renew is not None:
            self._reader = Reader(self._renew(start), config)
        # Loader workers get the same seeds on all ranks, or they would not give one stream.
        has_own_seeds = config.shard is False or (
            start.method.reads_on_each_rank and config.shard is None
        )
        has_own_seeds = bool(self.is_split) if is_indexed(self._loader) else has_own_seeds
        self._reader.open(start, saved, worker_rank=peers.rank if has_own_seeds else 0)
        skipped = saved.done if saved else 0
        if skipped:
            self.outline = start.outline
        else:
            self._compare()
            self.outline = self._outline_now()

        wanted = start.done
        if (
            start.method.reads_on_each_rank
            and start.is_split is None
            and self._was_read_by_every_rank(start)
        ):
            wanted //= start.ranks
        batches = iter(self._reader)
        if config.devices > 1:
            batches = map(_joined, chunks(batches, config.devices))
        if self.is_split:
            ahead = None if type(self._loader) in (list, tuple) else config.accumulate
            own = sync_batch_counts(batches, peers, ahead)
            skipped += sum(map(_global_samples, take(own, wanted - skipped, _global_samples)))
        else:
            past = take(batches, wanted - skipped, lambda each: each.samples)
            skipped += sum(each.samples for each in past)
            own = round_robin(batches, peers.rank, peers.world_size)
        self._reader.close()  # The pass is now `own`'s alone, and ends when that is dropped.
        return Reading(wanted, skipped, own)

    def snapshots(self, done: int, *, is_mid_window: bool) -> tuple[Snapshot, ...]:
        reader, peers = self._reader, self._config.peers
        if not (reader.has_state and reader.has_started):
            return ()
        own = self._snapshot if done else self._between_epochs()
        # A loader that is ahead of the training cannot tell its place. An earlier state will do.
        is_level = not (is_mid_window or reader.is_unsettled)
        if done and (all(peers.all_gather(is_level)) if self.is_split else is_level):
            own = self._snapshot = reader.snapshot(done)
        by_rank = peers.all_gather(own) if self.is_split else [own]
        return tuple(each for each in by_rank if each) if all(by_rank) else ()

    def _between_epochs(self) -> Snapshot | None:
        """What the loader carries from one epoch into the next, such as its own count of them."""
        is_carried = self._reader.has_state and self._reader.is_exhausted and not self._renew
        return self._reader.snapshot(0) if is_carried else None

    def _saved_snapshot(self, start: Position) -> Snapshot | None:
        peers = self._config.peers
        if not (start.snapshots and self._reader.has_state):
            return None
        if self.is_split is None and start.ranks == peers.world_size:
            self.is_split = start.is_split  # In mid-epoch there is no start to compare.
        if self.is_split and start.is_split and start.ranks == peers.world_size:
            return start.snapshots[peers.rank]
        return start.snapshots[0] if self.is_split is False and not start.is_split else None

    def _compare(self) -> None:
        loader, config = self._loader, self._config
        is_left_to_us = config.shard is None and config.peers.world_size > 1
        may_split_itself = is_indexed(loader) and not yields_what_it_collates(loader)
        is_due = self.is_split is None or (is_left_to_us and may_split_itself and not self.is_split)
        if self._has_compared or not is_due:
            return
        self._has_compared = True
        first = [each.batch for each in self._reader.peek(BATCHES_COMPARED)]
        is_alike = are_alike(first, config.peers)
        if self.is_split is None:
            self.is_split = not is_alike
        elif not is_alike:
            warn(
                f"The {type(loader).__name__} has the same indices on every rank, so it is split "
                f"among them. But it gives them different batches. {REMEDY}"
            )

    def _outline_now(self) -> Outline:
        loader = self._loader
        length = length_of(loader.dataset) if isinstance(loader, DataLoader) else None
        if isinstance(loader, list | tuple):
            self._list_length = length = self._list_length or sum(map(count_samples, loader))
        if not (first := self._reader.peek(1)):
            return Outline(length)
        return Outline(length, digest(first[0].batch, reads_devices=False), first[0].samples)

    def _was_read_by_every_rank(self, start: Position) -> bool:
        """Whether each rank had all of this, so that the position counts it as many times."""
        is_stream = not (is_indexed(self._loader) or isinstance(self._loader, Sequence))
        is_same_run = start.ranks == self._config.peers.world_size
        return is_stream and is_same_run and self._config.shard is None and not self.is_split

    def _count_steps(self) -> int | None:
        loader, config = self._loader, self._config
        is_sized = not isinstance(loader, DataLoader) or length_of(loader.dataset) is not None
        length = length_of(loader) if is_sized else None
        if self.is_split is None:
            return None
        if not self.is_split:
            return length and -(-length // (config.devices * config.peers.world_size))
        by_rank = config.peers.all_gather(length)
        return (
            None if None in by_rank else -(-max(filter(None, by_rank), default=0) // config.devices)
        )


def _is_split_without_reading(loader: Iterable[object], config: ShardConfig) -> bool | None:
    if config.peers.world_size == 1:
        return False
    if is_indexed(loader):
        return is_indexed_split(loader, config)
    if config.shard is not None:
        return not config.shard
    if isinstance(loader, list | tuple):
        ends = [*loader[:BATCHES_COMPARED], *loader[-1:]]
        return not are_alike(ends, config.peers, len(loader))
    return None


def _global_samples(batch: WeightedBatch[B]) -> int:
    return batch.global_samples


def _joined(group: list[WeightedBatch[B]]) -> WeightedBatch[B]:
    samples = [each.samples for each in group]
    is_known = all(each.indices is not None for each in group)
    indices = list(itertools.chain(*(each.indices or () for each in group))) if is_known else None
    return WeightedBatch(
        join_batches([each.batch for each in group], samples), sum(samples), indices
    )
