"""A DataLoader's samplers, and whether they have split its data among the ranks already."""

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torchbay.core.messages import package_of
from torchbay.data.dataloaders import (
    AnyDataLoader,
    index_sampler_name,
    length_of,
    with_inner_datasets,
)
from torchbay.data.sharding import Peers
from torchbay.errors import MisconfigurationException


def _distributed_sampler(loader: AnyDataLoader, peers: Peers) -> DistributedSampler[Any] | None:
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


def is_split_already(loader: object, peers: Peers, shard: bool | None) -> bool:
    """Whether each rank has its own part of the data. Every rank must call this."""
    sampler = _distributed_sampler(loader, peers) if isinstance(loader, DataLoader) else None
    if sampler is None or not isinstance(loader, DataLoader):
        return shard is False and peers.world_size > 1
    if shard is not False and not rank_samplers(loader, peers):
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
    if (split := _distributed_sampler(loader, peers)) is None:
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


def listeners_of(loader: object) -> list[object]:
    """The loader and its parts, any of which may have ``set_epoch``."""
    if not isinstance(loader, DataLoader):
        return [loader]
    samplers = with_inner_samplers(getattr(loader, index_sampler_name(loader)))
    return [*with_inner_datasets(loader.dataset), *samplers, loader]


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
