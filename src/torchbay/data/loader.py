"""`PreparedLoader`: a rank's batches, their weights, and its place in the epoch."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import attrs

from torchbay.core.messages import warn
from torchbay.core.options import flag, whole_number
from torchbay.data.kinds import source_of
from torchbay.data.position import Outline, Position
from torchbay.data.sharding import Share
from torchbay.data.source import LoaderContext as LoaderContext
from torchbay.data.source import LoaderHooks as LoaderHooks
from torchbay.data.weights import (
    BatchWeight,
    LabelCheck,
    WeightedBatch,
    require_batch_weight,
    weigh,
)
from torchbay.distributed.collectives import CommonRefusal
from torchbay.distributed.fillers import FillerWeight, Weight
from torchbay.errors import MisconfigurationException

B = TypeVar("B")

#: What to do with a batch whose weight is in doubt, even where no batches are combined.
Doubts: TypeAlias = Literal["refuse", "note", "ignore"]


class PreparedLoader(Generic[B]):
    """What `Worker.prepare_loader` returns. Each pass over it is one epoch.

    Its attributes describe the current batch, and raise an error if there is none. To read ahead,
    use `weighted`. Put the loader in a checkpoint to resume in mid-epoch.
    """

    def __init__(
        self,
        loader: Iterable[B] | Callable[[], Iterable[B]],
        context: LoaderContext,
        *,
        accumulate: int,
        shard: bool | None,
        batch_weight: BatchWeight | None,
    ) -> None:
        require_batch_weight(batch_weight)
        self._context, self._batch_weight = context, batch_weight
        self._accumulate = whole_number("accumulate", accumulate, most=sys.maxsize)
        shard = None if shard is None else flag("shard", shard)
        may_prefetch = batch_weight is None  # That is promised the batch on the host.
        self._source = source_of(loader, context, shard, self._accumulate, may_prefetch)
        self._labels = LabelCheck()
        self._doubt: str | None = None
        self._current: Share[B] | None = None
        self.set_epoch(0)

    def weighted(self) -> Iterator[WeightedBatch[B]]:
        """A pass that gives each batch with its own figures."""
        return map(_record, self._pass())

    @property
    def weight(self) -> float:
        """The current batch's `WeightedBatch.weight`."""
        current = self._current
        if current is not None and current.doubt is None:
            return current.weight
        return _record(self._require_current("weight")).weight

    @property
    def samples(self) -> int:
        """The current batch's `WeightedBatch.samples`."""
        return self._require_current("samples").samples

    @property
    def should_step(self) -> bool:
        """The current batch's `WeightedBatch.should_step`."""
        return self._require_current("should_step").ends_window

    @property
    def indices(self) -> Sequence[object] | None:
        """The current batch's `WeightedBatch.indices`."""
        return self._require_current("indices").indices

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start that epoch. Otherwise epochs count up from 0."""
        epoch, context = whole_number("epoch", epoch, least=0), self._context
        self._go_to(Position(epoch=epoch, ranks=context.world_size, seed=context.seed))

    def __iter__(self) -> Iterator[B]:
        return map(_BATCH, self._pass())

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        steps = self._source.steps()
        if steps is None:
            raise TypeError("This loader's length is not known before it has been read.")
        return steps

    # Any, in both: it holds the loader's own state, if that has one.
    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its samples all ranks together have consumed.

        If the loader has its own ``state_dict``, that is included, and every rank must call this.
        """
        start, source = self._start, self._source
        if not self._is_open and (start.done or start.snapshots):  # Loaded, and not read since.
            return start.as_state()
        return attrs.evolve(
            start,
            done=self._done,
            ranks=self._context.world_size,
            is_split=source.is_split,
            outline=source.outline() if self._done else Outline(),
            snapshots=source.snapshots(self._done),
        ).as_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume there, or start that epoch again if the data has changed."""
        self._go_to(Position.of_state(self._context.migrate(state), self._context.seed))

    def _go_to(self, start: Position) -> None:
        self._start, self._done, self._is_open = start, start.done, False

    def _require_current(self, name: str) -> Share[B]:
        if self._current is None:
            raise MisconfigurationException(
                f"loader.{name} describes the current batch, but no pass is under way. To read "
                f"ahead or to use batches again, go over loader.weighted() and use each.{name}."
            )
        return self._current

    def _open(self) -> Iterator[Share[B]]:
        if self._is_open:  # The last pass was broken off.
            self.set_epoch(self._start.epoch + 1)
        context, source, saved = self._context, self._source, self._start
        context.diverge()
        reading = source.read(saved)
        if saved.done:
            own = saved.change_to(
                source.outline(), source.is_split, context.world_size, is_even=reading.is_even
            )
            if own is None and reading.is_short:
                own = f"it now ends after {reading.skipped} samples"
            if change := next(filter(None, context.all_gather(own)), None):
                self.set_epoch(saved.epoch)
                reading = source.read(attrs.evolve(self._start, is_repeated=True))
                if context.rank == 0:
                    warn(
                        f"The checkpoint is {saved.done} samples into epoch {saved.epoch}, but the "
                        f"loader has changed: {change}. That epoch starts again, so that no "
                        "sample is left out."
                    )
        self._done, self._is_open = reading.skipped, True
        return reading.batches

    def _checked(self, each: Share[B], *, is_strict: bool) -> Share[B]:
        each.doubt = self._doubt = self._doubt or each.doubt or self._labels.doubt(each.batch)
        if each.doubt and is_strict:
            is_common = self._context.world_size == 1
            raise (CommonRefusal if is_common else MisconfigurationException)(each.doubt)
        return each

    def _pass(
        self, doubts: Doubts = "ignore", *, holds_epoch: bool = False
    ) -> Generator[Share[B], None, None]:
        context = self._context
        move, mark, mark_step = context.move, context.hooks.mark, context.mark_step
        is_shared, fillers, count = context.world_size > 1, context.fillers.latest, 0
        context.listeners.setdefault(self._source, [])
        try:
            batches = self._open()
            is_weighed = doubts != "ignore" or is_shared or self._accumulate > 1
            if self._batch_weight is None and is_weighed:
                is_strict = doubts == "refuse"
                batches = map(functools.partial(self._checked, is_strict=is_strict), batches)
            else:  # The weight is given, or is 1 whatever the batch holds.
                batches = itertools.chain(map(_beyond_doubt, itertools.islice(batches, 1)), batches)
            for each in weigh(batches, context, self._accumulate, self._batch_weight):
                self._current = each
                self._done += each.global_samples
                count += 1
                if is_shared:
                    fillers[self] = not each.samples, tuple(map(bool, each.samples_by_rank))
                    each.weight = Weight(each.weight) if each.samples else FillerWeight()
                # Before the batch, so that a resumed run has as many cuts: each one reseeds XLA.
                if mark_step:
                    mark_step()
                each.batch = move(each.batch)
                if mark:
                    mark(each.batch)
                yield each
            count = 0
            if mark_step:
                mark_step()
        finally:
            fillers.pop(self, None)
            if not holds_epoch:
                context.listeners.pop(self._source, None)
            if count != 1:  # After `next(iter(loader))`, only that batch can be meant.
                self._current = None
        self.set_epoch(self._start.epoch + 1)


_BATCH = operator.attrgetter("batch")


def _record(each: Share[B]) -> WeightedBatch[B]:
    figures = each.samples, each.ends_window, each.indices, each.weight, each.doubt
    return WeightedBatch(each.batch, *figures)


def _beyond_doubt(each: Share[B]) -> Share[B]:
    each.doubt = None
    return each


# The Trainer uses these, which are kept out of the public API.


def shares(
    loader: PreparedLoader[B], doubts: Doubts, *, holds_epoch: bool = False
) -> Generator[Share[B], None, None]:
    """A pass, with each batch's figures.

    With `holds_epoch`, no other loader tells this one's data set an epoch, even after the pass.
    """
    return loader._pass(doubts, holds_epoch=holds_epoch)  # noqa: SLF001


def look_ahead(loader: PreparedLoader[B]) -> None:
    """Open the next pass now, so that the ranks compare its first batches."""
    loader._source.look_ahead(loader._start)  # noqa: SLF001


def put_back(loader: PreparedLoader[B], each: Share[B]) -> None:
    """Leave the latest batch to a resumed run. The pass must not go on."""
    loader._done -= each.global_samples  # noqa: SLF001


def loader_of(loader: PreparedLoader[B]) -> object:
    """What the user passed, or what their function returned."""
    return loader._source.loader  # noqa: SLF001


def outline_of(loader: PreparedLoader[B]) -> Outline:
    """Of the pass that was last opened, as far as that is the same on any number of ranks."""
    found = loader._source.outline()  # noqa: SLF001
    is_split = loader._source.is_split  # noqa: SLF001
    return attrs.evolve(found, digest=None) if is_split and found.content else found
