"""What every kind of loader is turned into, and what decides its batches besides the loader."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import attrs

from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.rng import derived_seed
from torchbay.data.sharding import Peers, WeightedBatch

B = TypeVar("B")


@attrs.frozen(kw_only=True)
class ShardConfig:
    peers: Peers
    #: Whether we split the data. ``None`` leaves that to a comparison among the ranks.
    shard: bool | None = None
    seed: int = 0
    accumulate: int = 1
    #: The devices that this rank feeds; as many batches are joined into one.
    devices: int = 1
    pinned: bool = False
    has_batch_weight: bool = False
    #: As in `LoaderHooks`. Any: batches pass through unchanged.
    prefetch: Callable[[Iterable[Any]], Iterable[Any]] = iter

    def epoch_seed(self, seed: int, epoch: int) -> int:
        """Ranks share it unless told otherwise: they may each take a part of one shuffled order."""
        is_own = self.shard is False and self.peers.rank > 0
        return derived_seed(seed, epoch, *(["rank", self.peers.rank] if is_own else []))


@attrs.frozen
class Reading(Generic[B]):
    """The rest of an epoch."""

    #: The samples that all ranks were to skip.
    wanted: int
    #: Those that they have skipped. It differs if the data has changed.
    skipped: int
    batches: Iterator[WeightedBatch[B]]


class Source(Protocol[B]):
    @property
    def is_split(self) -> bool | None:
        """Whether each rank has data of its own; ``None`` until the ranks have compared."""

    @property
    def outline(self) -> Outline:
        """That of the epoch that was last read."""

    def steps(self) -> int | None:
        """The batches that each rank gets in an epoch, if that is known."""

    def read(self, start: Position) -> Reading[B]: ...

    def snapshots(self, done: int, *, is_mid_window: bool) -> tuple[Snapshot, ...]:
        """For a `Position` after `done` samples. Every rank must call it."""
