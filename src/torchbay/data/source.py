"""What every kind of loader is turned into, and what decides its batches besides the loader."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import attrs

from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.rng import derived_seed
from torchbay.data.sharding import Peers, Share

B = TypeVar("B")


@attrs.frozen(kw_only=True)
class ShardConfig:
    peers: Peers
    #: Whether we split the data. With ``None`` we do, once the ranks have found it to be the same.
    shard: bool | None
    seed: int
    accumulate: int
    #: The devices that this rank feeds; as many batches are joined into one.
    devices: int
    pinned: bool
    #: As in `LoaderHooks`. Any: batches pass through unchanged.
    prefetch: Callable[[Iterable[Any]], Iterable[Any]]
    #: Calls ``set_epoch`` on those of the objects that have it.
    tell_epoch: Callable[[int, Iterable[object]], None]
    #: Whether the caller is the worker's own thread.
    is_own_thread: Callable[[], bool]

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
    batches: Iterator[Share[B]]
    #: Whether the batches that were skipped are all of one size.
    is_even: bool = True


class Source(Protocol[B]):
    @property
    def loader(self) -> Iterable[B]: ...

    @property
    def is_split(self) -> bool:
        """Whether each rank has data of its own."""

    def steps(self) -> int | None:
        """The batches that each rank gets in an epoch, if that is known."""

    def look_ahead(self, start: Position) -> None:
        """Find out now what reading from `start` would show at its beginning."""

    def read(self, start: Position) -> Reading[B]: ...

    def close(self) -> None:
        """Let go of any persistent loader workers."""

    def outline(self) -> Outline:
        """That of the epoch that was last read or looked at."""

    def snapshots(self, done: int, *, is_ahead: bool) -> tuple[Snapshot, ...]:
        """For a `Position` after `done` samples. Every rank must call it."""
