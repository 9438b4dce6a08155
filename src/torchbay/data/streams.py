"""Any loader whose batches have to be read to be counted: streams, lists and subclasses."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import attrs
from torch.utils.data import DataLoader

from torchbay.data.batches import clone, count_samples
from torchbay.data.comparison import BATCHES_COMPARED, compared_now_and_then, require_alike
from torchbay.data.dataloaders import is_indexed, length_of
from torchbay.data.indexed import IndexedSource
from torchbay.data.joining import join_batches
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.readers import Reader
from torchbay.data.sharding import (
    Share,
    chunks,
    round_robin,
    sync_batch_counts,
)
from torchbay.data.source import Reading, ShardConfig
from torchbay.distributed.digests import digest
from torchbay.errors import CheckpointError

B = TypeVar("B")


class StreamSource(Generic[B]):
    """Unless the data is split already, every rank reads all batches and keeps its own."""

    def __init__(
        self,
        loader: Iterable[B],
        config: ShardConfig,
        is_split: bool,
        renew: Callable[[Position], Iterable[B]] | None = None,
    ) -> None:
        """`renew` gives the loader for each epoch, if one pass uses it up."""
        self.loader, self._config, self.is_split, self._renew = loader, config, is_split, renew
        self._reader = Reader(loader, config)
        self._list = (
            loader if type(loader) in (list, tuple) and isinstance(loader, Sequence) else None
        )
        self._is_shared = config.peers.world_size > 1 and not is_split
        self._is_unverified = self._is_shared and config.shard is None
        self._steps = self._count_steps()
        self._outline = Outline()
        #: The loader's state as the epoch began, and the latest from which it can be resumed.
        self._opening: Snapshot | None = None
        self._snapshot: Snapshot | None = None
        #: Where the reader has been opened, and not read on from yet.
        self._looked_at: Position | None = None
        self._has_read = False
        if self._list is not None and self._is_unverified:
            ends = [*self._list[:BATCHES_COMPARED], *self._list[-1:]]
            require_alike(ends, config.peers, len(self._list))
            self._is_unverified = False

    def steps(self) -> int | None:
        return self._steps

    def close(self) -> None:
        self._reader = Reader(self.loader, self._config)

    def outline(self) -> Outline:
        if (batches := self._list) is None or self._outline.content:
            return self._outline
        spread = batches[:: max(1, len(batches) // BATCHES_COMPARED)]
        content, length = digest(spread, reads_devices=False), sum(map(count_samples, batches))
        self._outline = attrs.evolve(self._outline, length=length, content=content)
        return self._outline

    def look_ahead(self, start: Position) -> None:
        if self._looked_at is not None and not start.snapshots and self._looked_at == start:
            return
        saved = self._saved_snapshot(start)
        if saved and saved.done and self._resumes_from(start, saved):
            self._opening = None if saved.opening is None else Snapshot(saved.opening)
            self._snapshot, self._outline = saved, attrs.evolve(start.outline, length=self._length)
        else:
            if saved and saved.done:
                saved = self._reader.initial if saved.opening is None else Snapshot(saved.opening)
            self._snapshot = self._opening = saved or self._between_epochs()
            self._open(start, saved)
            self._look_at_first_batches()
        self._looked_at = start

    def read(self, start: Position) -> Reading[B]:
        config, peers, loader = self._config, self._config.peers, self.loader
        if start.method.draws_indices and is_indexed(loader) and loader.batch_sampler is not None:
            return IndexedSource[B](loader, config, self.is_split).read(start)
        self.look_ahead(start)
        self._looked_at = None
        wanted, skipped = start.done, self._snapshot.done if self._snapshot else 0
        if start.method.reads_on_each_rank and self._was_read_by_every_rank(start):
            wanted //= start.ranks
        batches = iter(self._reader)
        if self._is_shared and self._reader.rng:
            batches = compared_now_and_then(batches, self._reader.rng, config)
        if config.devices > 1:
            batches = map(_joined, chunks(batches, config.devices))
        if self.is_split:
            ahead = config.accumulate if self._list is None else None
            batches = sync_batch_counts(batches, peers, ahead)
        sizes: set[int] = set()
        for each in batches if skipped < wanted else ():
            sizes.add(max(each.samples_by_rank, default=each.samples))
            if skipped + each.global_samples > wanted:  # The batch size has changed.
                batches, wanted = itertools.chain([each], batches), skipped
                break
            if (skipped := skipped + each.global_samples) == wanted:
                break
        if not self.is_split:
            batches = round_robin(batches, peers.rank, peers.world_size)
        self._reader.close()  # The pass is now that of `batches` alone, and ends with it.
        batches = batches if self._list is None else map(_cloned, batches)
        return Reading(wanted, skipped, batches, is_even=len(sizes) <= 1)

    def snapshots(self, done: int, *, is_ahead: bool) -> tuple[Snapshot, ...]:
        reader, peers = self._reader, self._config.peers
        if not (reader.has_state and reader.rng):
            return ()
        own = self._snapshot if done else self._between_epochs()
        # A loader that is ahead of the training cannot tell its place. An earlier state will do.
        is_level = not (is_ahead or reader.is_unsettled)
        if done and (all(peers.all_gather(is_level)) if self.is_split else is_level):
            if own := reader.snapshot(done):
                opening = self._opening and self._opening.state
                own = attrs.evolve(own, following=self._following(), opening=opening)
            self._snapshot = own
        by_rank = peers.all_gather(own) if self.is_split else [own]
        return tuple(each for each in by_rank if each) if all(by_rank) else ()

    def _open(self, start: Position, snapshot: Snapshot | None) -> None:
        config = self._config
        if self._renew is not None:
            self._reader = Reader(self._renew(start), config)
        elif self._has_read and start.is_repeated and isinstance(self.loader, Iterator):
            raise CheckpointError(
                f"The loader has changed since the checkpoint, and a {type(self.loader).__name__} "
                "cannot start its epoch again. Pass a function that returns a new one."
            )
        # Loader workers get the same seeds on all ranks, or they would not give one stream.
        has_own_seeds = start.method.reads_on_each_rank and config.shard is None
        has_own_seeds = self.is_split or (has_own_seeds and not is_indexed(self.loader))
        self._reader.open(start, snapshot, worker_rank=config.peers.rank if has_own_seeds else 0)
        self._has_read = True

    def _resumes_from(self, start: Position, saved: Snapshot) -> bool:
        """A state may lack something, such as a shuffle buffer, and its next batch shows that."""
        try:
            self._open(start, saved)
            is_exact = saved.following is None or saved.following == self._following()
        except Exception:  # noqa: BLE001 - data that fails will do so again from the start
            is_exact = False
        return all(self._config.peers.all_gather(is_exact))

    def _following(self) -> str | None:
        return digest([each.batch for each in self._reader.peek(1)], reads_devices=False)

    def _look_at_first_batches(self) -> None:
        if self._is_unverified:
            first = [each.batch for each in self._reader.peek(BATCHES_COMPARED)]
            require_alike(first, self._config.peers, self._steps)
            self._is_unverified = False
        self._outline = Outline(self._length)
        for each in self._reader.peek(1):
            found = digest(each.batch, reads_devices=False)
            self._outline = Outline(self._length, found, each.samples, readers=self._readers)

    @property
    def _length(self) -> int | None:
        return length_of(self.loader.dataset) if isinstance(self.loader, DataLoader) else None

    @property
    def _readers(self) -> int | None:
        loader = self.loader
        is_stream = isinstance(loader, DataLoader) and not is_indexed(loader)
        return max(1, getattr(loader, "num_workers", 1)) if is_stream else None

    def _between_epochs(self) -> Snapshot | None:
        """What the loader carries from one epoch into the next, such as its own count of them."""
        is_carried = self._reader.has_state and self._reader.is_exhausted and not self._renew
        return self._reader.snapshot(0) if is_carried else None

    def _saved_snapshot(self, start: Position) -> Snapshot | None:
        peers = self._config.peers
        if start.is_repeated:
            return self._opening or self._reader.initial
        if not (start.snapshots and self._reader.has_state) or self.is_split != start.is_split:
            return None
        if not self.is_split:
            return start.snapshots[0]
        return start.snapshots[peers.rank] if start.ranks == peers.world_size else None

    def _was_read_by_every_rank(self, start: Position) -> bool:
        """Whether each rank had all of this, so that the position counts it as many times."""
        is_stream = not (is_indexed(self.loader) or isinstance(self.loader, Sequence))
        is_same_run = start.is_split is None and start.ranks == self._config.peers.world_size
        return is_stream and is_same_run and self._is_shared

    def _count_steps(self) -> int | None:
        loader, config = self.loader, self._config
        is_sized = not isinstance(loader, DataLoader) or length_of(loader.dataset) is not None
        length = length_of(loader) if is_sized else None
        if not self.is_split:
            return length and -(-length // (config.devices * config.peers.world_size))
        by_rank = config.peers.all_gather(length)
        return (
            None if None in by_rank else -(-max(filter(None, by_rank), default=0) // config.devices)
        )


def _cloned(each: Share[B]) -> Share[B]:
    each.batch = clone(each.batch)
    return each


def _joined(group: list[Share[B]]) -> Share[B]:
    samples = [each.samples for each in group]
    is_known = all(each.indices is not None for each in group)
    indices = list(itertools.chain(*(each.indices or () for each in group))) if is_known else None
    joined = Share(join_batches([each.batch for each in group], samples), sum(samples), indices)
    joined.doubt = group[0].doubt
    return joined
