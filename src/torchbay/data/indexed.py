"""A plain DataLoader with a batch sampler. Its indices are split, so a rank loads only its own."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from torchbay.core.messages import package_of
from torchbay.data import dataloaders, samplers
from torchbay.data.batches import clone
from torchbay.data.comparison import compared_once, require_one_data_set
from torchbay.data.dataloaders import AnyDataLoader, index_sampler_name, length_of
from torchbay.data.position import Outline, Position
from torchbay.data.probing import load_apart
from torchbay.data.rng import IsolatedRng
from torchbay.data.sharding import Indices, Share, chunks, round_robin, sync_batch_counts, take
from torchbay.data.source import LoaderContext, Reading, Source
from torchbay.distributed.digests import digest

B = TypeVar("B")

_BATCHES_DRAWN_AT_ONCE = 256
_INDICES_IN_OUTLINE = 64
_SAMPLES_IN_OUTLINE = 16
#: With any other sampler, the data set's keys need not be the numbers below its length.
_WHOLE_RANGE = (SequentialSampler, RandomSampler, DistributedSampler)


class IndexedSource(Source[B]):
    loader: AnyDataLoader

    def __init__(
        self, loader: AnyDataLoader, context: LoaderContext, shard: bool | None, may_prefetch: bool
    ) -> None:
        super().__init__(loader, context, shard)
        self._may_prefetch, self._relay = may_prefetch, dataloaders.Relay()
        is_pinned = context.pinned or loader.pin_memory
        needs_care = is_pinned or not dataloaders.gives_new_batches(loader)
        self._collates = needs_care and dataloaders.is_plain(loader)
        self._own = self._copy()
        #: The epoch's first indices.
        self._head: Indices = []
        self._outline: Outline | None = None
        self._is_unverified = self._is_shared
        # Now, so that one rank can look at a batch alone. Drawing may use up other samplers.
        drawn_from = samplers.with_inner_samplers(self._sampler())
        if self._is_shared and all(package_of(type(each)) == "torch" for each in drawn_from):
            self.open(Position(epoch=0, ranks=context.world_size, seed=context.seed))

    def open(self, start: Position) -> Reading[B]:
        context, batches = self._context, self._index_batches(start)
        steps = max(1, _BATCHES_DRAWN_AT_ONCE // self._group)  # As many as are drawn anyway.
        first = list(itertools.islice(batches, steps * self._group // context.hooks.devices))
        if self._is_unverified:
            require_one_data_set(self.loader, first, context, self._shard)
            self._is_unverified = False
        self._head = list(itertools.islice(itertools.chain(*first), _INDICES_IN_OUTLINE))
        self._outline, batches = None, itertools.chain(first, batches)
        if self.is_split:
            return self._open_own_shard(batches, start)
        past = list(take(batches, start.done, len))
        done = sum(map(len, past))
        if done > start.done:  # After a change of batch size, a run can resume inside a batch.
            batches, done = itertools.chain([past.pop()[start.done - done :]], batches), start.done
        rank, ranks = context.rank, context.world_size
        loaded = self._load(past[rank::ranks], round_robin(_counted(batches), rank, ranks), start)
        is_fixed = type(self.loader.sampler) is SequentialSampler and self.loader.batch_size
        if self._is_shared and not is_fixed:
            loaded = compared_once(loaded, self._head, context)
        return Reading(loaded, done, done < start.done)

    def close(self) -> None:
        super().close()
        self._own = self._copy()

    def outline(self) -> Outline:
        if self._outline is None:
            length, head = length_of(self.loader.dataset), self._head
            indices = head[:_SAMPLES_IN_OUTLINE]
            if length and type(self.loader.sampler) in _WHOLE_RANGE and self.loader.batch_size:
                indices = range(0, length, max(1, length // _SAMPLES_IN_OUTLINE))
            # Twice, because samples that are augmented without a seed tell nothing.
            loads = load_apart(self.loader, [list(indices)] if head else [], collate_fn=_as_is)
            first, second = map(digest, itertools.islice(loads, 2))
            content = first if first == second else None
            self._outline = Outline(length, digest(head), len(head), content)
        return self._outline

    # Any: a batch sampler is whatever yields lists of indices.
    def _sampler(self) -> Any:
        loader, name = self.loader, index_sampler_name(self.loader)
        return samplers.rank_samplers(loader, self._context).get(name, getattr(loader, name))

    def _own_steps(self) -> int | None:
        if (batches := length_of(sampler := self._sampler())) is None:
            return None
        return batches // self._group if _drops_last(sampler) else -(-batches // self._group)

    def _index_batches(self, start: Position) -> Iterator[Indices]:
        self._context.require_own_thread()
        self._tell_epoch(start.epoch, samplers.listeners_of(self.loader))
        sampler = self._sampler()
        batches = _drawn(sampler, self._new_rng(start, samplers.with_inner_samplers(sampler)))
        if self._group > 1 and _drops_last(sampler):  # All batches of a step, or none.
            whole = (each for each in chunks(batches, self._group) if len(each) == self._group)
            batches = itertools.chain.from_iterable(whole)
        if (devices := self._context.hooks.devices) > 1:
            batches = (list(itertools.chain(*each)) for each in chunks(batches, devices))
        return batches

    def _open_own_shard(self, batches: Iterator[Indices], start: Position) -> Reading[B]:
        own = sync_batch_counts(_counted(batches), self._context, _BATCHES_DRAWN_AT_ONCE)
        first = list(itertools.islice(own, 1))
        own = itertools.chain(first, own)
        past = list(take(own, start.done, lambda each: each.global_samples))
        done = sum(each.global_samples for each in past)
        loaded = self._load([each.batch for each in past], own, start)
        if first and not all(first[0].samples_by_rank):
            # A rank without data repeats a loaded batch, as another's indices mean nothing to it.
            spare = next(load_apart(self.loader, [first[0].batch])) if first[0].samples else []
            lent = next(filter(None, self._context.all_gather(spare)))[0]
            loaded = loaded if spare else (each.holding(clone(lent)) for each in own)
        return Reading(loaded, done, done < start.done)

    # Any: a record's indices give way to the batch that is loaded for them.
    def _load(
        self, past: list[Indices], remaining: Iterator[Share[Any]], start: Position
    ) -> Iterator[Share[B]]:
        # A new copy, as set_epoch may have changed the loader.
        self._own = loader = dataloaders.keeping_workers(self._copy(), self._own)
        prefetch = self._context.hooks.prefetch if self._may_prefetch else iter
        # A prefetching thread must not draw random numbers, for samples or for indices.
        if prefetch is iter or not loader.num_workers or self.steps() is None:
            prefetch = iter
        else:
            remaining = iter(list(remaining))
        # Loader workers have random states of their own, which only loading again brings back.
        replayed = past if loader.num_workers else []
        to_load, to_yield = itertools.tee(remaining)
        self._relay.items = itertools.chain(replayed, map(operator.attrgetter("indices"), to_load))
        dataloaders.seed_workers(loader, start.seed, start.epoch, self._context.rank)
        loaded = itertools.islice(prefetch(loader), len(replayed), None)
        for batch, own in zip(loaded, to_yield, strict=False):
            own.batch = batch.batch if self._collates else batch
            yield own

    def _copy(self) -> AnyDataLoader:
        changes = dataloaders.collating(self.loader, self._context.pinned) if self._collates else {}
        changes[index_sampler_name(self.loader)] = self._relay
        return dataloaders.copy_of(self.loader, **changes)


def _drawn(sampler: Iterable[Iterable[object]], rng: IsolatedRng) -> Iterator[Indices]:
    with rng:  # Some batch samplers refill one list, which drawing ahead would overwrite.
        groups = chunks(map(list, sampler), _BATCHES_DRAWN_AT_ONCE)
    while True:
        with rng:
            drawn = next(groups, [])
        yield from drawn
        if len(drawn) < _BATCHES_DRAWN_AT_ONCE:
            return


def _as_is(samples: object) -> object:
    return samples


def _drops_last(sampler: object) -> bool:
    return bool(getattr(sampler, "drop_last", False))


def _counted(batches: Iterable[Indices]) -> Iterator[Share[Indices]]:
    return (Share(each, len(each), each) for each in batches)
