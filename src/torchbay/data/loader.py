"""`PreparedLoader`: a rank's batches, their weights, and its place in the epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from torchbay.core.messages import warn
from torchbay.core.options import whole_number
from torchbay.data.batches import Mover
from torchbay.data.sharding import Peers
from torchbay.data.sources import ShardConfig, source_of

B = TypeVar("B")


@attrs.frozen
class LoaderHooks:
    """What a strategy may change in how batches reach a device."""

    #: The devices that one process feeds.
    devices: int = 1
    #: Called with each batch once it is on the device.
    mark: Callable[[object], None] | None = None
    #: Wraps a DataLoader to load ahead. Any: batches pass through unchanged.
    prefetch: Callable[[Iterable[Any]], Iterable[Any]] = iter


@attrs.define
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
    #: Whether the batch in use is a repeated one.
    is_filler: bool = False


class PreparedLoader(Generic[B]):
    """What `Worker.prepare_loader` returns. Each pass over it is one epoch.

    Its attributes describe the latest batch. Put it in a checkpoint to resume in mid-epoch.
    """

    #: For `Worker.backward`: it makes the gradient a mean over the samples of all ranks in the
    #: optimizer step. 0 for a batch that is repeated because this rank has none left.
    weight: float
    #: The samples in the batch; 0 for a repeated one.
    samples: int
    #: Whether the optimizer should step after this batch.
    should_step: bool

    def __init__(
        self, loader: Iterable[B], context: LoaderContext, accumulate: int, deal: bool
    ) -> None:
        accumulate, hooks = whole_number("accumulate", accumulate), context.hooks
        config = ShardConfig(
            context.peers, context.seed, accumulate, hooks.devices, context.pinned, hooks.prefetch
        )
        self._source = source_of(loader, config, deal)
        self._context = context
        self.weight, self.samples, self.should_step = 1.0, 0, True
        self.set_epoch(0)

    @property
    def indices(self) -> Sequence[object] | None:
        """The batch's indices in the data set; ``None`` if the loader has no batch sampler."""
        return self._source.indices

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start that epoch. Otherwise epochs count up from 0."""
        self._epoch, self._done, self._is_open = whole_number("epoch", epoch, least=0), 0, False

    def __iter__(self) -> Iterator[B]:
        if self._is_open:  # The last pass was broken off.
            self.set_epoch(self._epoch + 1)
        self._is_open = True
        context = self._context
        move, mark, mark_step = context.move, context.hooks.mark, context.mark_step
        context.diverge()
        was_filler = context.is_filler
        try:
            for slot in self._source.epoch(self._epoch, self._done):
                batch, self.samples, self.weight, self.should_step, total = slot
                self._done += total
                context.is_filler = not self.samples
                # Before the batch, so that a resumed run has as many cuts: each one reseeds XLA.
                if mark_step:
                    mark_step()
                batch = move(batch)
                if mark:
                    mark(batch)
                yield batch
            if mark_step:
                mark_step()
        finally:
            context.is_filler = was_filler
        self.set_epoch(self._epoch + 1)

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        steps = self._source.steps()
        if steps is None:
            raise TypeError("This loader's length is not known before it has been read.")
        return steps

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the samples that all ranks together have had of it."""
        return {"epoch": self._epoch, "done": self._done, "ranks": self._context.peers.world_size}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from there."""
        self.set_epoch(state["epoch"])
        self._done = state["done"]
        ranks = self._context.peers.world_size
        if self._done and self._source.is_split and state["ranks"] != ranks:
            warn(
                f"This loader was split among {state['ranks']} rank(s), and now among {ranks}. "
                f"It skips {self._done} samples, which may not be the ones that were trained on."
            )
