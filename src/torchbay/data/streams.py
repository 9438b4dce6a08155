"""Any loader whose batches have to be read to be counted: streams, lists and subclasses."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
from torch.utils.data import DataLoader, default_collate

from torchbay.data import dataloaders, samplers
from torchbay.data.batches import clone, count_samples
from torchbay.data.comparison import BATCHES_COMPARED, compared_now_and_then, require_alike
from torchbay.data.dataloaders import Collated, is_indexed, is_plain, length_of
from torchbay.data.indexed import IndexedSource
from torchbay.data.joining import join_batches
from torchbay.data.position import Outline, Position
from torchbay.data.rng import IsolatedRng
from torchbay.data.sharding import Indices, Share, chunks, round_robin, sync_batch_counts
from torchbay.data.source import LoaderContext, Reading, Source
from torchbay.data.weights import miscount
from torchbay.distributed.digests import digest
from torchbay.errors import CheckpointError

B = TypeVar("B")


class StreamSource(Source[B]):
    """Unless the data is split already, every rank reads all batches and keeps its own."""

    def __init__(
        self,
        loader: Iterable[B],
        context: LoaderContext,
        shard: bool | None,
        accumulate: int,
        renew: Callable[[Position], Iterable[B]] | None,
    ) -> None:
        """`renew` gives the loader for each epoch, if one pass uses it up."""
        super().__init__(loader, context, shard)
        self._accumulate, self._renew, self._relay = accumulate, renew, dataloaders.Relay()
        #: Any: it may have any of several optional methods.
        self._own: Any = self._copy()
        is_list = type(loader) in (list, tuple)
        self._list = loader if is_list and isinstance(loader, Sequence) else None
        self._is_unverified = self._is_shared and shard is None
        self._outline = Outline()
        #: The random numbers of the latest pass. A list has none.
        self._rng: IsolatedRng | None = None
        if self._list is not None and self._is_unverified:
            ends = [*self._list[:BATCHES_COMPARED], *self._list[-1:]]
            require_alike(ends, context, len(self._list))
            self._is_unverified = False

    def close(self) -> None:
        super().close()
        self._own = self._copy()

    def outline(self) -> Outline:
        if (batches := self._list) is not None and not self._outline.content:
            spread = batches[:: max(1, len(batches) // BATCHES_COMPARED)]
            content, length = digest(spread, reads_devices=False), sum(map(count_samples, batches))
            self._outline = attrs.evolve(self._outline, length=length, content=content)
        return self._outline

    def open(self, start: Position) -> Reading[B]:
        context, loader, wanted = self._context, self.loader, start.done
        # The first release drew the indices of a subclass, and gave each rank all of a stream.
        if start.is_legacy and is_indexed(loader) and loader.batch_sampler is not None:
            return IndexedSource[B](loader, context, self._shard, may_prefetch=False).open(start)
        is_stream = not (is_indexed(loader) or isinstance(loader, Sequence))
        if start.is_legacy and start.is_split is None and is_stream and self._is_shared:
            wanted //= start.ranks if start.ranks == context.world_size else 1
        skipped, batches = self._begin(start)
        if self._is_shared and self._rng:
            batches = compared_now_and_then(batches, self._rng, context, self._shard)
        if context.hooks.devices > 1:
            batches = map(_joined, chunks(batches, context.hooks.devices))
        if self.is_split:
            ahead = self._accumulate if self._list is None else None
            batches = sync_batch_counts(batches, context, ahead)
        sizes: set[int] = set()
        while skipped < wanted and (each := next(batches, None)):
            sizes.add(max(each.samples_by_rank, default=each.samples))
            if skipped + each.global_samples > wanted:  # The batch size has changed.
                batches, wanted = itertools.chain([each], batches), skipped
            else:
                skipped += each.global_samples
        if not self.is_split:
            batches = round_robin(batches, context.rank, context.world_size)
        if self._list is not None:
            batches = (each.holding(clone(each.batch)) for each in batches)
        return Reading(batches, skipped, skipped < wanted, is_even=len(sizes) <= 1)

    def _begin(self, start: Position) -> tuple[int, Iterator[Share[B]]]:
        """The samples that the loader has passed already, and its batches from there on."""
        if self._list is not None:
            return 0, self._inspected(map(Share, self._list, map(count_samples, self._list)))
        rng = self._prepare(start)
        with rng:
            indices = None
            if is_indexed(self._own) and is_plain(self._own):  # So the batches' indices are known.
                self._relay.items, indices = itertools.tee(self._sampler)
            batches = iter(self._own)
        return 0, self._inspected(counted(batches, rng, indices, by_rows=start.is_legacy))

    def _prepare(self, start: Position) -> IsolatedRng:
        """Make the loader ready for that epoch."""
        loader = self.loader
        if self._renew is not None:
            self._own = self._renew(start)
        elif start.is_repeated and isinstance(loader, Iterator):
            raise CheckpointError(
                f"The loader has changed since the checkpoint, and a {type(loader).__name__} "
                "cannot start its epoch again. Pass a function that returns a new one."
            )
        if isinstance(loader, DataLoader) and is_plain(loader):  # Its copy keeps no state.
            self._tell_epoch(start.epoch, samplers.listeners_of(loader))
            self._own = dataloaders.keeping_workers(self._copy(), self._own)
        else:
            self._tell_epoch(start.epoch, samplers.listeners_of(self._own))
        if isinstance(self._own, DataLoader):
            # Loader workers get the same seeds on all ranks, or they would not give one stream.
            rank = self._context.rank if self.is_split else 0
            dataloaders.seed_workers(self._own, start.seed, start.epoch, rank)
        self._rng = self._new_rng(start, self._samplers)
        return self._rng

    def _inspected(self, batches: Iterator[Share[B]]) -> Iterator[Share[B]]:
        """Compare the epoch's first batches among the ranks, and take its outline from them."""
        first = list(itertools.islice(batches, BATCHES_COMPARED if self._is_unverified else 1))
        if self._is_unverified:
            require_alike([each.batch for each in first], self._context, self.steps())
            self._is_unverified = False
        loader, self._outline = self.loader, Outline(self._length())
        for each in first[:1]:
            workers = loader.num_workers if isinstance(loader, DataLoader) else None
            readers = None if workers is None or is_indexed(loader) else max(1, workers)
            found = digest(each.batch, reads_devices=False)
            self._outline = Outline(self._length(), found, each.samples, readers=readers)
            each.doubt = None if each.indices is not None else _doubt(each, loader)
        return itertools.chain(iter(first), batches)

    def _length(self) -> int | None:
        return length_of(self.loader.dataset) if isinstance(self.loader, DataLoader) else None

    def _own_steps(self) -> int | None:
        is_sized = not isinstance(self.loader, DataLoader) or self._length() is not None
        length = length_of(self.loader) if is_sized else None
        return length and -(-length // self._group)

    def _copy(self) -> Any:  # Any: as for `_own`.
        self._samplers: list[object] = []
        if not isinstance(loader := self.loader, DataLoader):
            return loader
        changes = samplers.rank_samplers(loader, self._context)
        self._sampler: Any = changes.get("sampler", loader.sampler)  # Any: it yields indices.
        batch_sampler = changes.get("batch_sampler", loader.batch_sampler)
        self._samplers = samplers.with_inner_samplers(self._sampler, batch_sampler)
        if dataloaders.yields_what_it_collates(loader):
            changes |= dataloaders.collating(loader, self._context.pinned)
        if is_indexed(loader) and is_plain(loader):
            changes["sampler"] = self._relay
        return dataloaders.copy_of(loader, **changes)


# Any: a batch may come inside a `Collated`.
def counted(
    batches: Iterator[Any], rng: IsolatedRng, indices: Iterator[object] | None, *, by_rows: bool
) -> Iterator[Share[Any]]:
    swap = rng.swap
    while True:
        swap()
        try:
            batch = next(batches)
        except StopIteration:
            return
        finally:
            swap()
        if type(batch) is Collated:
            batch, known = batch.batch, None if by_rows else batch.samples
        else:  # The loader may refill it for the batch after, or give it again.
            batch, known = clone(batch), None
        samples = count_samples(batch) if known is None else known
        yield Share(
            batch, samples, None if indices is None else _indices_of(next(indices), samples)
        )


def _indices_of(index: Any, samples: int) -> Indices:  # Any: one, or a list, array or tensor.
    is_many = type(index) is not int and (
        isinstance(index, list | tuple | range) or bool(getattr(index, "shape", ()))
    )
    return list(index) if is_many and len(index) == samples else [index] * samples


def _doubt(first: Share[B], loader: object) -> str | None:
    """Why the length of the batch's first tensor may not be its number of samples."""
    expected = None
    if isinstance(loader, DataLoader):
        if loader.batch_sampler is not None and dataloaders.yields_what_it_collates(loader):
            return None
        # A subclass's own collate function may lay a batch out in any way.
        if loader.batch_size and loader.collate_fn is not default_collate:
            expected = min(loader.batch_size, length_of(loader.dataset) or loader.batch_size)
    return miscount(first.batch, first.samples, expected)


def _joined(group: list[Share[B]]) -> Share[B]:
    samples = [each.samples for each in group]
    is_known = all(each.indices is not None for each in group)
    indices = list(itertools.chain(*(each.indices or () for each in group))) if is_known else None
    joined = Share(join_batches([each.batch for each in group], samples), sum(samples), indices)
    joined.doubt = group[0].doubt
    return joined
