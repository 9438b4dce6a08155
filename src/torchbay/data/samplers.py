"""The indices that a DataLoader's samplers give, shared among the ranks."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeAlias

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torchbay.data.rng import derived_seed, with_isolated_rng
from torchbay.data.sharding import Peers, RankBatch, chunks, round_robin, sync_batch_counts, take
from torchbay.errors import MisconfigurationException

Indices: TypeAlias = Sequence[object]

_BATCHES_DRAWN_AT_ONCE = 256


class IndexBatches:
    # Any, here and below: the type of a sample is of no concern.
    def __init__(self, loader: DataLoader[Any], peers: Peers, seed: int, devices: int) -> None:
        self._peers, self._seed, self._devices = peers, seed, devices
        self._batch_sampler: Any = loader.batch_sampler
        self._sampler = getattr(self._batch_sampler, "sampler", None)
        split = distributed_sampler(loader, peers)
        self.is_split = split is not None
        if split is not None and self._is_plain(split):
            self._sampler = copy.copy(split)
            self._sampler.rank = peers.rank  # One made before the launch has one rank for all.
            self._batch_sampler = copy.copy(self._batch_sampler)
            self._batch_sampler.sampler = _Unpadded(self._sampler)
        elif split is not None and split.rank != peers.rank:
            raise MisconfigurationException(
                f"Rank {peers.rank} has a {type(split).__name__} for rank {split.rank}, so some "
                "samples would count twice. Make it inside the worker, or leave it out."
            )
        #: The batches in one step, of which ``drop_last`` wants all or none.
        self._round = devices * (1 if self.is_split else peers.world_size)
        self._drops_last = bool(getattr(self._batch_sampler, "drop_last", False))

    def steps(self) -> int | None:
        try:
            batches = len(self._batch_sampler)
        except TypeError:
            return None
        return batches // self._round if self._drops_last else -(-batches // self._round)

    def turns(self, epoch: int, done: int) -> tuple[list[Indices], Iterator[RankBatch[Indices]]]:
        """This rank's batches among the first `done` samples, and its turns after them."""
        peers, batches = self._peers, self._batches(epoch)
        if self.is_split:
            # A list, so that the ranks confer now and not in some loader's thread.
            turns = iter(
                list(sync_batch_counts(((each, len(each)) for each in batches), peers, None))
            )
            return [turn[0] for turn in take(turns, done, lambda turn: sum(turn[1]))], turns
        past = list(take(batches, done, len))
        # After a change of batch size, a run can resume inside a batch.
        if (unseen := sum(map(len, past)) - done) > 0:
            batches = itertools.chain([past.pop()[-unseen:]], batches)
        counted = ((each, len(each)) for each in batches)
        return past[peers.rank :: peers.world_size], round_robin(
            counted, peers.rank, peers.world_size
        )

    def _batches(self, epoch: int) -> Iterator[Indices]:
        samplers = (self._batch_sampler, self._sampler)
        tell_epoch(epoch, *samplers)
        owned = (getattr(each, "generator", None) for each in samplers)
        batches: Iterator[Indices] = with_isolated_rng(
            _Copied(self._batch_sampler),
            derived_seed(self._seed, epoch),
            [each for each in owned if isinstance(each, torch.Generator)],
            chunk=_BATCHES_DRAWN_AT_ONCE,
        )
        if self._drops_last and self._round > 1:
            whole = (each for each in chunks(batches, self._round) if len(each) == self._round)
            batches = itertools.chain.from_iterable(whole)
        if self._devices > 1:
            batches = (list(itertools.chain(*each)) for each in chunks(batches, self._devices))
        return batches

    def _is_plain(self, sampler: object) -> bool:
        return type(sampler) is DistributedSampler and type(self._batch_sampler) is BatchSampler


def distributed_sampler(loader: DataLoader[Any], peers: Peers) -> DistributedSampler[Any] | None:
    """The sampler by which the user has split the loader among this run's ranks, if any."""
    if peers.world_size == 1:
        return None
    batches = loader.batch_sampler
    for sampler in (loader.sampler, batches, getattr(batches, "sampler", None)):
        if not isinstance(sampler, DistributedSampler):
            continue
        if sampler.num_replicas != peers.world_size:
            raise MisconfigurationException(
                f"The loader's DistributedSampler has num_replicas={sampler.num_replicas}, but the "
                f"run has {peers.world_size} ranks. Make them agree, or leave the sampler out."
            )
        return sampler
    return None


def tell_epoch(epoch: int, *listeners: object) -> None:
    for listener in listeners:
        if set_epoch := getattr(listener, "set_epoch", None):
            set_epoch(epoch)


class _Copied:
    """Some batch samplers refill one list, which drawing ahead would overwrite."""

    def __init__(self, batches: Iterable[Iterable[object]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Indices]:
        return map(list, self._batches)


class _Unpadded:
    """A DistributedSampler without the repeats that it adds to even out the ranks."""

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[object]:
        sampler, dataset = self._sampler, self._sampler.dataset
        total = len(dataset) if isinstance(dataset, Sized) else sampler.total_size
        return itertools.islice(sampler, len(range(sampler.rank, total, sampler.num_replicas)))
