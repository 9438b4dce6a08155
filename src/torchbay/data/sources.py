"""One rank's share of each kind of loader, for one epoch."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Generic, Protocol, TypeVar

import attrs
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchbay.data.batches import count_samples
from torchbay.data.joining import join
from torchbay.data.rng import derived_seed, with_isolated_rng
from torchbay.data.samplers import IndexBatches, distributed_sampler, tell_epoch
from torchbay.data.sharding import (
    CountedBatch,
    Peers,
    WeightedBatch,
    chunks,
    round_robin,
    sync_batch_counts,
    take,
    weigh,
)
from torchbay.errors import ContractError

B = TypeVar("B")
B_co = TypeVar("B_co", covariant=True)


@attrs.frozen
class ShardConfig:
    """What decides a rank's batches, besides the loader."""

    peers: Peers
    seed: int
    accumulate: int
    #: The devices that this rank feeds; as many batches are joined into one.
    devices: int
    pinned: bool
    prefetch: Callable[[Iterable[Any]], Iterable[Any]]  # Any: batches pass through unchanged.


class Source(Protocol[B_co]):
    #: Whether the user has split it by rank already.
    is_split: bool
    #: The data set's indices of the latest batch, where they are known.
    indices: Sequence[object] | None

    def steps(self) -> int | None: ...

    def epoch(self, epoch: int, done: int) -> Iterator[WeightedBatch[B_co]]:
        """The batches that are left once all ranks together have had `done` samples."""


def require_loader(given: object) -> None:
    is_indexed = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
    is_one_batch = isinstance(given, torch.Tensor | Mapping | str)
    if is_indexed or is_one_batch or not isinstance(given, Iterable):
        raise ContractError(
            f"The loader is a {type(given).__name__}, but it must be an iterable of batches. "
            "Wrap a data set in a DataLoader, or pass a list of batches."
        )


def source_of(loader: Iterable[B], config: ShardConfig, should_shard: bool) -> Source[B]:
    require_loader(loader)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if loader.batch_sampler is not None:
            return Indexed(loader, config)
        return Batches(loader, config, distributed_sampler(loader, config.peers) is not None)
    return Batches(loader, config, is_split=not should_shard)


class Indexed(Generic[B]):
    """A DataLoader with a batch sampler. Indices are dealt, so each rank loads only its own."""

    # Any: a DataLoader's parameter is the type of a sample, not of a batch.
    def __init__(self, loader: DataLoader[Any], config: ShardConfig) -> None:
        self._config = config
        self._batches = IndexBatches(loader, config.peers, config.seed, config.devices)
        self._wanted = _Relay()
        self._loader = _twin(loader, config, batch_sampler=self._wanted)
        self.is_split = self._batches.is_split
        self.indices: Sequence[object] | None = None

    def steps(self) -> int | None:
        return self._batches.steps()

    def epoch(self, epoch: int, done: int) -> Iterator[WeightedBatch[B]]:
        config, peers = self._config, self._config.peers
        tell_epoch(epoch, self._loader.dataset)
        past, turns = self._batches.turns(epoch, done)
        # Loader workers have random states of their own, which only loading again brings back.
        replayed = past if self._loader.num_workers else []
        ordered: collections.deque[WeightedBatch[Sequence[object]]] = collections.deque()

        def order() -> Iterator[Sequence[object]]:
            yield from replayed
            for slot in weigh(turns, peers.rank, config.accumulate):
                ordered.append(slot)
                yield slot[0]

        self._wanted.items = order()
        self._loader.generator = _generator(config, epoch)
        for batch in itertools.islice(config.prefetch(self._loader), len(replayed), None):
            self.indices, samples, weight, ends_window, total = ordered.popleft()
            yield batch, samples, weight, ends_window, total


class Batches(Generic[B]):
    """Any other iterable, whose batches have to be seen to be counted."""

    indices: Sequence[object] | None = None

    def __init__(self, loader: Iterable[B], config: ShardConfig, is_split: bool) -> None:
        self._config, self.is_split = config, is_split
        self._loader = _twin(loader, config) if isinstance(loader, DataLoader) else loader
        self._steps = None
        peers = config.peers
        if isinstance(loader, Sequence) and is_split:
            self._steps = max(peers.all_gather(-(-len(loader) // config.devices)))
        elif isinstance(loader, Sequence):
            self._steps = -(-len(loader) // (config.devices * peers.world_size))
        elif peers.world_size == 1 and (length := _length(loader)) is not None:
            self._steps = -(-length // config.devices)

    def steps(self) -> int | None:
        return self._steps

    def epoch(self, epoch: int, done: int) -> Iterator[WeightedBatch[B]]:
        config, peers = self._config, self._config.peers
        items = self._counted(epoch)
        if self.is_split:
            is_ready = isinstance(self._loader, list | tuple)
            turns = sync_batch_counts(items, peers, None if is_ready else config.accumulate)
            collections.deque(take(turns, done, lambda turn: sum(turn[1])), maxlen=0)
        else:
            collections.deque(take(items, done, lambda item: item[1]), maxlen=0)
            turns = round_robin(items, peers.rank, peers.world_size)
        return weigh(turns, peers.rank, config.accumulate)

    def _counted(self, epoch: int) -> Iterator[CountedBatch[B]]:
        batches = loader = self._loader
        if isinstance(loader, DataLoader):
            tell_epoch(epoch, loader.dataset, loader.sampler)
            # Ranks that deal one stream among them must all see the same stream.
            loader.generator = _generator(self._config, epoch, by_rank=self.is_split)
        if not isinstance(loader, list | tuple):
            tell_epoch(epoch, loader)
            own = getattr(getattr(loader, "sampler", None), "generator", None)
            generators = [own] if isinstance(own, torch.Generator) else []
            batches = with_isolated_rng(loader, derived_seed(self._config.seed, epoch), generators)
        items = ((batch, count_samples(batch)) for batch in batches)
        if self._config.devices == 1:
            return items
        return map(_joined, chunks(items, self._config.devices))


class _Relay:
    """A batch sampler that can be pointed elsewhere, so that persistent workers live on."""

    def __init__(self) -> None:
        self.items: Iterator[Sequence[object]] = iter(())

    def __iter__(self) -> Iterator[Sequence[object]]:
        return self.items


def _twin(loader: DataLoader[Any], config: ShardConfig, **changes: object) -> DataLoader[Any]:
    """A copy that keeps the class, the collate function and every setting of the workers."""
    twin = copy.copy(loader)
    # A DataLoader refuses plain assignment to most of these.
    vars(twin).update(
        changes, pin_memory=loader.pin_memory or config.pinned, in_order=True, _iterator=None
    )
    return twin


def _generator(config: ShardConfig, epoch: int, *, by_rank: bool = True) -> torch.Generator:
    """For the seeds of loader workers. Without it they would be drawn from the global state."""
    rank = config.peers.rank if by_rank else 0
    return torch.Generator().manual_seed(derived_seed(config.seed, epoch, "workers", rank))


def _joined(items: list[CountedBatch[B]]) -> CountedBatch[B]:
    counts = [count for _, count in items]
    return join([batch for batch, _ in items], counts), sum(counts)


def _length(loader: object) -> int | None:
    sized = loader.dataset if isinstance(loader, DataLoader) else loader
    return len(loader) if isinstance(sized, Sized) and isinstance(loader, Sized) else None
