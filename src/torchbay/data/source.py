"""What every kind of loader is turned into: a source of this rank's batches."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

import attrs

from torchbay.data.position import Outline, Position, Snapshot
from torchbay.data.sharding import WeightedBatch

B = TypeVar("B")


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
