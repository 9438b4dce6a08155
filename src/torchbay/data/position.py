"""A place in an epoch, as a checkpoint holds it, and whether it still fits the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

_VERSION = 4


@attrs.frozen
class Outline:
    """Enough of an epoch's data to notice that it has changed. ``None`` stands for unknown."""

    #: The samples in the data set.
    length: int | None = None
    #: A digest of the first indices, or of the first batch.
    digest: str | None = None
    #: The samples that the digest covers.
    covered: int = 0
    #: A digest of a few samples or batches from all over the data.
    content: str | None = None
    #: The processes that take turns at a stream's batches.
    readers: int | None = None

    def change_to(self, new: Outline) -> str | None:
        """How the data has changed, as far as that shows."""
        if None not in (self.length, new.length) and self.length != new.length:
            return f"it had {self.length} samples, and now has {new.length}"
        if self.covered != new.covered:
            return None  # A batch of another size has another digest, whatever it holds.
        pairs = ((self.digest, new.digest), (self.content, new.content))
        is_changed = any(before and now and before != now for before, now in pairs)
        return "its samples or their order are different" if is_changed else None


@attrs.frozen
class Snapshot:
    """The state of a loader that has ``state_dict``, on one rank."""

    # Any, here and below: a state holds whatever its owner put there.
    state: Any
    #: The samples that all ranks had had. 0 is between epochs.
    done: int = 0
    #: The random numbers that the loader was drawing, unless it drew only as it started.
    rng: dict[str, Any] | None = None
    #: If it did: those that it had after the next batch, as it may draw again later.
    later_rng: dict[str, Any] | None = None
    is_exhausted: bool = False
    #: A digest of the batch that came next. A state that leads to another is incomplete.
    following: str | None = None
    #: The loader's state as the epoch began, unless that was its first.
    opening: Any = None


@attrs.frozen(kw_only=True)
class Position:
    epoch: int
    #: The samples that all ranks together have had of the epoch.
    done: int = 0
    ranks: int
    #: The seed that ordered this epoch.
    seed: int
    #: Whether each rank had data of its own; ``None`` if that was not known.
    is_split: bool | None = None
    #: This rank's.
    outline: Outline = Outline()
    #: One for each rank if the data is split, else one for all. Most loaders have none.
    snapshots: tuple[Snapshot, ...] = ()
    #: Whether the first release began this epoch, which must be ordered and counted as it did.
    is_legacy: bool = False
    #: Whether this epoch starts again, because its data has changed. It is never saved as such.
    is_repeated: bool = False

    # Any, in both: this is what a checkpoint holds.
    def as_state(self) -> dict[str, Any]:
        saved = attrs.filters.exclude("is_repeated")
        return attrs.asdict(self, recurse=False, filter=saved) | {
            "version": _VERSION,
            "outline": attrs.asdict(self.outline),
            "snapshots": [attrs.asdict(each, recurse=False) for each in self.snapshots],
        }

    @classmethod
    def of_state(cls, state: Mapping[str, Any], seed: int) -> Position:
        """`seed` is that of this run. It takes over once the saved epoch has been finished."""
        place = {key: state[key] for key in ("epoch", "done", "ranks", "is_split", "is_legacy")}
        return cls(
            **place,
            seed=state["seed"] if state["done"] and state["seed"] is not None else seed,
            outline=Outline(**state["outline"]),
            snapshots=tuple(Snapshot(**each) for each in state["snapshots"]),
        )

    def change_to(self, found: Outline, is_split: bool, ranks: int, *, is_even: bool) -> str | None:
        """Why skipping `done` samples would not skip just those that were trained on."""
        if ranks != self.ranks and (is_split or self.is_split):
            return f"it was split among {self.ranks} rank(s), and now among {ranks}"
        if ranks > 1 and self.is_split not in (None, is_split):
            return "torchbay split it in one run, but each rank had its own shard in the other"
        before = self.outline
        if before.readers and before.readers != (found.readers or 1):
            return "it has another num_workers, and so another order"
        # Only even batches, cut from one sequence, keep their order when their size changes.
        if before.covered not in (0, found.covered) and (not is_even or (found.readers or 1) > 1):
            return "its batches have other sizes, and may have another order"
        return before.change_to(found)
