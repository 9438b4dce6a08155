"""`PreparedLoader`: a rank's batches, their weights, and its place in the epoch."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from torchbay.core.messages import short_repr
from torchbay.core.options import flag, whole_number
from torchbay.data.batches import Mover
from torchbay.data.kinds import is_loader_function, source_of, source_of_function
from torchbay.data.position import Position
from torchbay.data.sharding import BatchWeight, Peers, WeightedBatch, weigh
from torchbay.data.source import ShardConfig
from torchbay.errors import ContractError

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

    peers: Peers
    seed: int
    #: Gives this rank random numbers of its own, from the first batch on.
    diverge: Callable[[], None]
    hooks: LoaderHooks
    move: Mover
    mark_step: Callable[[], None] | None
    pinned: bool
    #: Brings a saved position up to date. Any: it holds the loader's own state.
    migrate: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    #: The loaders in mid-pass, oldest first. Any: their batches are of no concern.
    open_loaders: list[PreparedLoader[Any]] = attrs.field(factory=list, init=False)

    def is_filler(self) -> bool:
        """Whether the batch in use, that of the innermost pass, is a repeated one."""
        return bool(self.open_loaders) and not self.open_loaders[-1].samples


class PreparedLoader(Generic[B]):
    """What `Worker.prepare_loader` returns. Each pass over it is one epoch.

    Its attributes describe the latest batch. Put it in a checkpoint to resume in mid-epoch.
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
        self._config = config = ShardConfig(
            peers=context.peers,
            shard=None if shard is None else flag("shard", shard),
            seed=context.seed,
            accumulate=whole_number("accumulate", accumulate, most=sys.maxsize),
            devices=context.hooks.devices,
            pinned=context.pinned,
            has_batch_weight=batch_weight is not None,
            # batch_weight is promised the batch on the host.
            prefetch=iter if batch_weight else context.hooks.prefetch,
        )
        if is_loader_function(loader):
            self._source = source_of_function(loader, config)
        else:
            self._source = source_of(loader, config)
        self._context, self._batch_weight = context, batch_weight
        self._latest: WeightedBatch[Any] = _NO_BATCH  # Any: only its figures are used.
        self.set_epoch(0)

    @property
    def weight(self) -> float:
        """The batch's weight, for `Worker.backward`.

        It makes the gradient a mean over the samples of all ranks in the optimizer step, or over
        what ``batch_weight`` counts. It is 0 for a batch that is repeated because this rank has
        none left.
        """
        return self._latest.weight

    @property
    def samples(self) -> int:
        """The number of samples in the batch, or 0 for a repeated batch."""
        return self._latest.samples

    @property
    def should_step(self) -> bool:
        """Whether the optimizer should step after this batch."""
        return self._latest.ends_window

    @property
    def indices(self) -> Sequence[object] | None:
        """The batch's indices in the data set; ``None`` for a stream, a list or a subclass."""
        return self._latest.indices

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start that epoch. Otherwise epochs count up from 0."""
        epoch, config = whole_number("epoch", epoch, least=0), self._config
        self._go_to(Position(epoch=epoch, ranks=config.peers.world_size, seed=config.seed))

    def __iter__(self) -> Iterator[B]:
        return map(_BATCH, weighted_batches(self))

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
        is_mid_window = not self._latest.ends_window
        return attrs.evolve(
            start,
            done=self._done,
            ranks=self._config.peers.world_size,
            is_split=source.is_split,
            outline=source.outline,
            snapshots=source.snapshots(self._done, is_mid_window=is_mid_window),
        ).as_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from that state. That pass warns if the data has changed."""
        self._go_to(Position.of_state(self._context.migrate(state), self._config.seed))

    def _go_to(self, start: Position) -> None:
        self._start, self._done, self._is_open = start, start.done, False

    def _open(self) -> Iterator[WeightedBatch[B]]:
        if self._is_open:  # The last pass was broken off.
            self.set_epoch(self._start.epoch + 1)
        self._context.diverge()
        source, peers = self._source, self._config.peers
        reading = source.read(self._start)
        self._done, self._is_open = reading.skipped, True
        if reading.wanted and peers.rank == 0:
            attrs.evolve(self._start, done=reading.wanted).check(
                source.outline,
                reached=reading.skipped,
                is_split=bool(source.is_split),
                ranks=peers.world_size,
            )
        return reading.batches

    def _pass(self) -> Generator[WeightedBatch[B], None, None]:
        context, config = self._context, self._config
        move, mark, mark_step = context.move, context.hooks.mark, context.mark_step
        batches = weigh(self._open(), config.peers, config.accumulate, self._batch_weight)
        context.open_loaders.append(self)
        try:
            for each in batches:
                self._latest = each
                self._done += each.global_samples
                # Before the batch, so that a resumed run has as many cuts: each one reseeds XLA.
                if mark_step:
                    mark_step()
                each.batch = move(each.batch)
                if mark:
                    mark(each.batch)
                yield each
            if mark_step:
                mark_step()
        finally:
            context.open_loaders.remove(self)
            self._latest = copy.copy(self._latest)
            self._latest.batch = None  # It holds device memory.
        self.set_epoch(self._start.epoch + 1)


_BATCH = operator.attrgetter("batch")
_NO_BATCH = WeightedBatch(None, 0)
_NO_BATCH.weight = 1.0


def weighted_batches(loader: PreparedLoader[B]) -> Generator[WeightedBatch[B], None, None]:
    """A pass over the loader that gives each batch with its figures. The Trainer uses this."""
    return loader._pass()  # noqa: SLF001 - of this module, and kept out of the public API


def require_batch_weight(given: object) -> None:
    if given is not None and not callable(given):
        raise ContractError(
            f"batch_weight={short_repr(given)}: this must be a function of the batch, as in "
            "lambda batch: batch['attention_mask'].sum()."
        )
