"""What every kind of loader is turned into, and what decides its batches besides the loader."""

from __future__ import annotations

import abc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import attrs
import torch

from torchbay.data.batches import Mover
from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.rng import IsolatedRng, derived_seed
from torchbay.data.samplers import is_split_already
from torchbay.data.sharding import Share
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.counts import C, Counts
from torchbay.distributed.fillers import Fillers
from torchbay.errors import MisconfigurationException

B = TypeVar("B")


@attrs.frozen
class LoaderHooks:
    """What a strategy may change in how batches reach a device."""

    #: The devices that one process feeds.
    devices: int = 1
    #: Called with each batch once it is on the device.
    mark: Callable[[object], None] | None = None
    #: Wraps a ``DataLoader`` to load ahead, perhaps in a thread. It is used only where that draws
    #: no random numbers: for an indexed data set of known length that loader workers read.
    prefetch: Callable[[Iterable[Any]], Iterable[Any]] = iter  # Any: batches pass through.


@attrs.frozen
class LoaderContext:
    """What the loaders of one worker share."""

    peers: Collectives
    counts: Counts
    seed: int
    #: Gives this rank random numbers of its own, from the first batch on.
    diverge: Callable[[], None]
    hooks: LoaderHooks
    move: Mover
    mark_step: Callable[[], None] | None
    pinned: bool
    #: Brings a saved position up to date. Any: it holds the loader's own state.
    migrate: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    fillers: Fillers
    thread: int = attrs.field(factory=threading.get_ident, init=False)
    #: For each source in mid-epoch, the data sets and samplers that it has told that epoch.
    listeners: dict[object, list[object]] = attrs.field(factory=dict, init=False)
    #: Any: each has its own type of batch.
    sources: weakref.WeakSet[Source[Any]] = attrs.field(factory=weakref.WeakSet, init=False)

    @property
    def rank(self) -> int:
        return self.peers.rank

    @property
    def world_size(self) -> int:
        return self.peers.world_size

    def close(self) -> None:
        """The garbage collector would come late, and then wait 5 seconds for each loader worker."""
        for each in self.sources:
            each.close()

    def all_gather(self, value: B) -> list[B]:
        self.require_own_thread()
        return self.peers.all_gather(value)

    def gather_counts(self, own: C) -> list[C]:
        self.require_own_thread()
        return self.counts.gather(own)

    def require_own_thread(self) -> None:
        """Two threads would take each other's messages and random numbers."""
        if self.world_size > 1 and threading.get_ident() != self.thread:
            raise MisconfigurationException(
                "This loader is being read in another thread than the worker's, where the ranks "
                "cannot keep it in step. Read it in the worker's thread, and use a DataLoader's "
                "num_workers to load ahead."
            )

    def epoch_seed(self, seed: int, epoch: int, shard: bool | None) -> int:
        """Ranks share it unless told otherwise: they may each take a part of one shuffled order."""
        is_own = shard is False and self.rank > 0
        return derived_seed(seed, epoch, *(["rank", self.rank] if is_own else []))


@attrs.frozen
class Reading(Generic[B]):
    """The rest of an epoch."""

    batches: Iterator[Share[B]]
    #: The samples that all ranks have skipped.
    skipped: int
    #: Whether the data ended before the position.
    is_short: bool
    #: Whether the batches that were skipped are all of one size.
    is_even: bool = True


class Source(abc.ABC, Generic[B]):
    def __init__(self, loader: Iterable[B], context: LoaderContext, shard: bool | None) -> None:
        self.loader, self._context, self._shard = loader, context, shard
        #: Whether each rank has data of its own.
        self.is_split = is_split_already(loader, context, shard)
        #: The batches in one step: one for each device that reads this data.
        self._group = context.hooks.devices * (1 if self.is_split else context.world_size)
        #: Whether several ranks have all of it, and each keeps a part.
        self._is_shared = context.world_size > 1 and not self.is_split
        self._steps_by_rank = context.all_gather(self._own_steps()) if self.is_split else []
        self._looked_at: tuple[Position, Reading[B]] | None = None
        context.sources.add(self)

    @abc.abstractmethod
    def open(self, start: Position) -> Reading[B]: ...

    @abc.abstractmethod
    def outline(self) -> Outline:
        """That of the epoch that was last opened."""

    @abc.abstractmethod
    def _own_steps(self) -> int | None: ...

    def steps(self) -> int | None:
        """The batches that each rank gets in an epoch, if that is known."""
        if len(set(by_rank := self._steps_by_rank)) <= 1:
            return self._own_steps()
        return None if None in by_rank else max(each or 0 for each in by_rank)

    def look_ahead(self, start: Position) -> None:
        """Open a pass now, and keep it for `read`."""
        self._looked_at = start, self.read(start)

    def read(self, start: Position) -> Reading[B]:
        kept, self._looked_at = self._looked_at, None
        return kept[1] if kept and not start.snapshots and kept[0] == start else self.open(start)

    def close(self) -> None:
        """Let go of any loader workers."""
        self._looked_at = None

    def snapshots(self, done: int) -> tuple[Snapshot, ...]:
        """For a `Position` after `done` samples. Every rank must call it."""
        return ()

    def _new_rng(self, start: Position, samplers: Iterable[object]) -> IsolatedRng:
        owned = (getattr(each, "generator", None) for each in samplers)
        seed = self._context.epoch_seed(start.seed, start.epoch, self._shard)
        return IsolatedRng(seed, [each for each in owned if isinstance(each, torch.Generator)])

    def _tell_epoch(self, epoch: int, listeners: Iterable[object]) -> None:
        """A data set that another loader is in the middle of keeps that loader's epoch."""
        held = self._context.listeners
        others = {id(each) for owner in held if owner is not self for each in held[owner]}
        own = [each for each in listeners if id(each) not in others]
        for each in own:
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)
        if self in held:
            held[self] = own
