"""The indices that a DataLoader's samplers give, shared among the ranks."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import attrs
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torchbay.core.messages import package_of
from torchbay.data.dataloaders import (
    AnyDataLoader,
    index_sampler_name,
    length_of,
    with_inner_datasets,
)
from torchbay.data.position import Position
from torchbay.data.rng import IsolatedRng, with_isolated_rng
from torchbay.data.sharding import (
    Indices,
    Peers,
    Share,
    chunks,
    other_thread,
    round_robin,
    sync_batch_counts,
    take,
)
from torchbay.data.source import ShardConfig
from torchbay.errors import MisconfigurationException

BATCHES_DRAWN_AT_ONCE = 256
_INDICES_IN_OUTLINE = 64


@attrs.frozen
class EpochIndices:
    #: This rank's batches before the position.
    past: list[Indices]
    #: The samples that all ranks had before the position.
    done: int
    remaining: Iterator[Share[Indices]]
    #: The epoch's first indices.
    head: Indices
    #: The ranks that have no batch at all. Another rank's indices may mean nothing to them.
    idle_ranks: frozenset[int] = frozenset()


class IndexBatches:
    def __init__(self, loader: AnyDataLoader, config: ShardConfig, is_split: bool) -> None:
        self._config, self._is_split, self._loader = config, is_split, loader
        peers = config.peers
        self._sampler = self._own_sampler()
        #: The batches in one step, of which ``drop_last`` wants all or none.
        self._group = config.devices * (1 if is_split else peers.world_size)
        self._steps_by_rank = peers.all_gather(self._own_steps()) if is_split else None

    def steps(self) -> int | None:
        own, by_rank = self._own_steps(), self._steps_by_rank
        if by_rank is None or len(set(by_rank)) == 1:
            return own
        return None if None in by_rank else max(each or 0 for each in by_rank)

    def from_position(self, start: Position) -> EpochIndices:
        peers, batches = self._config.peers, self._batches(start)
        if peers.world_size > 1 and not self._config.is_own_thread():
            batches = self._drawn_twice(batches, start)
        first = list(take(batches, _INDICES_IN_OUTLINE, len))
        head = list(itertools.islice(itertools.chain(*first), _INDICES_IN_OUTLINE))
        batches = itertools.chain(first, batches)
        if self._is_split:
            own = sync_batch_counts(_counted(batches), peers, BATCHES_DRAWN_AT_ONCE)
            opening = list(itertools.islice(own, 1))
            idle = {r for each in opening for r, has in enumerate(each.samples_by_rank) if not has}
            own = itertools.chain(opening, own)
            steps = list(take(own, start.done, lambda each: each.global_samples))
            done = sum(each.global_samples for each in steps)
            return EpochIndices([each.batch for each in steps], done, own, head, frozenset(idle))
        past = list(take(batches, start.done, len))
        done = sum(map(len, past))
        if done > start.done:  # After a change of batch size, a run can resume inside a batch.
            batches, done = itertools.chain([past.pop()[start.done - done :]], batches), start.done
        own = round_robin(_counted(batches), peers.rank, peers.world_size)
        return EpochIndices(past[peers.rank :: peers.world_size], done, own, head)

    def _drawn_twice(self, batches: Iterator[Indices], start: Position) -> Iterator[Indices]:
        """The worker's own thread may take some of the random numbers that the sampler needs."""
        if self._own_steps() is None or (drawn := list(batches)) != list(self._batches(start)):
            raise other_thread()
        return iter(drawn)

    # Any: a batch sampler is whatever yields lists of indices.
    def _own_sampler(self) -> Any:
        loader, name = self._loader, index_sampler_name(self._loader)
        return rank_samplers(loader, self._config.peers).get(name, getattr(loader, name))

    @property
    def _drops_last(self) -> bool:
        return bool(getattr(self._sampler, "drop_last", False))

    def _own_steps(self) -> int | None:
        if (batches := length_of(self._sampler)) is None:
            return None
        return batches // self._group if self._drops_last else -(-batches // self._group)

    def _batches(self, start: Position) -> Iterator[Indices]:
        tell_loader_epoch(start.epoch, self._loader, self._config)
        self._sampler = self._own_sampler()
        samplers = with_inner_samplers(self._sampler)
        rng = IsolatedRng(self._config.epoch_seed(start.seed, start.epoch), generators_of(samplers))
        batches = with_isolated_rng(_copied(self._sampler), rng, ahead=BATCHES_DRAWN_AT_ONCE)
        if self._drops_last and self._group > 1:
            whole = (each for each in chunks(batches, self._group) if len(each) == self._group)
            batches = itertools.chain.from_iterable(whole)
        if (devices := self._config.devices) > 1:
            batches = (list(itertools.chain(*each)) for each in chunks(batches, devices))
        return batches


def distributed_sampler(loader: AnyDataLoader, peers: Peers) -> DistributedSampler[Any] | None:
    """The sampler by which the user has split the loader among this run's ranks, if any."""
    if peers.world_size == 1:
        return None
    for sampler in with_inner_samplers(loader.sampler, loader.batch_sampler):
        if not isinstance(sampler, DistributedSampler):
            continue
        if sampler.num_replicas != peers.world_size:
            raise MisconfigurationException(
                f"The loader's DistributedSampler has num_replicas={sampler.num_replicas}, but the "
                f"run has {peers.world_size} ranks. Pass num_replicas={peers.world_size}, or leave "
                "the sampler out."
            )
        return sampler
    return None


def is_split_already(loader: object, config: ShardConfig) -> bool:
    """Whether each rank has its own part of the data. Every rank must call this."""
    peers = config.peers
    if (
        not isinstance(loader, DataLoader)
        or (sampler := distributed_sampler(loader, peers)) is None
    ):
        return config.shard is False and peers.world_size > 1
    if config.shard is not False and not rank_samplers(loader, peers):
        lengths, whole = peers.all_gather(length_of(sampler)), length_of(sampler.dataset)
        if None in lengths or sum(filter(None, lengths)) > (whole or 0):
            raise MisconfigurationException(
                f"The loader's {type(sampler).__name__} gives the ranks {lengths} of {whole} "
                "samples, and torchbay cannot tell which of them only pad the shards. Use torch's "
                "own DistributedSampler and BatchSampler, or neither. If every index is meant to "
                "count, pass shard=False."
            )
    return True


def rank_samplers(loader: AnyDataLoader, peers: Peers) -> dict[str, object]:
    """What to replace, so that a ``DistributedSampler`` gives this rank's indices once."""
    if (split := distributed_sampler(loader, peers)) is None:
        return {}
    name = index_sampler_name(loader)
    outer = getattr(loader, name)
    is_known = isinstance(outer, BatchSampler) and package_of(type(outer)) in ("torch", "torchdata")
    if type(split).__iter__ is DistributedSampler.__iter__ and (is_known or outer is split):
        own = _Unpadded(split, peers.rank)
        if outer is split:
            return {name: own}
        outer = copy.copy(outer)
        outer.sampler = own
        return {name: outer}
    if split.rank != peers.rank:
        raise MisconfigurationException(
            f"Rank {peers.rank} has a {type(split).__name__} for rank {split.rank}, so some "
            "samples would count twice. Create it inside the worker, or leave it out."
        )
    return {}


def with_inner_samplers(*samplers: object) -> list[object]:
    """The samplers, and those that they wrap, each once."""
    found = [*samplers, *(getattr(each, "sampler", None) for each in samplers)]
    return list({id(each): each for each in found if each is not None}.values())


def generators_of(samplers: Iterable[object]) -> list[torch.Generator]:
    owned = (getattr(each, "generator", None) for each in samplers)
    return [each for each in owned if isinstance(each, torch.Generator)]


def tell_loader_epoch(epoch: int, loader: AnyDataLoader, config: ShardConfig) -> None:
    """Tell the loader and its parts. A subclass may then change them, so copy them afterwards."""
    samplers = with_inner_samplers(getattr(loader, index_sampler_name(loader)))
    config.tell_epoch(epoch, [*with_inner_datasets(loader.dataset), *samplers, loader])


def _copied(batches: Iterable[Iterable[object]]) -> Iterator[Indices]:
    """Some batch samplers refill one list, which drawing ahead would overwrite."""
    yield from map(list, batches)


def _counted(batches: Iterable[Indices]) -> Iterator[Share[Indices]]:
    return (Share(each, len(each), each) for each in batches)


class _Unpadded:
    """A DistributedSampler without the repeats that it adds to even out the ranks."""

    def __init__(self, sampler: DistributedSampler[Any], rank: int) -> None:
        self._sampler = copy.copy(sampler)
        self._sampler.rank = rank  # One that was made before the launch has one rank for all.

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        sampler, dataset = self._sampler, self._sampler.dataset
        total = len(dataset) if isinstance(dataset, Sized) else sampler.total_size
        return len(range(sampler.rank, min(total, sampler.total_size), sampler.num_replicas))

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(self._sampler, len(self))
