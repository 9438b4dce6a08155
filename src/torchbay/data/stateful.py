"""A loader with a ``state_dict``, through which it returns to its position without reading."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import TypeVar

import attrs
import torch

from torchbay.core.messages import warn
from torchbay.data.batches import DEEPEST
from torchbay.data.position import Position, Snapshot
from torchbay.data.rng import IsolatedRng, State, host_state, set_host_state
from torchbay.data.sharding import Share
from torchbay.data.streams import StreamSource, counted
from torchbay.distributed.digests import digest
from torchbay.distributed.trees import parts

B = TypeVar("B")
T = TypeVar("T")


class StatefulSource(StreamSource[B]):
    #: The state as the epoch began, and the latest from which it can be resumed.
    _opening: Snapshot | None = None
    _latest: Snapshot | None = None
    #: The state that the loader had before it first went on from mid-epoch.
    _initial: Snapshot | None = None
    _is_exhausted = False
    #: A digest of the random state after the epoch's first batch.
    _numbers_after_first: str | None = None
    _batches: Iterator[Share[B]] = iter(())

    def close(self) -> None:
        super().close()
        self._batches = iter(())

    def snapshots(self, done: int) -> tuple[Snapshot, ...]:
        if self._rng is None:
            return ()
        # A loader that is ahead of the training cannot tell its place. An earlier state will do.
        if done and self._resumed_at + sum(self._by_rank(self._samples_read)) == done:
            self._latest = self._snapshot(done)
        by_rank = self._by_rank(self._latest if done else self._between_epochs())
        return tuple(each for each in by_rank if each) if all(by_rank) else ()

    def _by_rank(self, own: T) -> list[T]:
        return self._context.all_gather(own) if self.is_split else [own]

    def _begin(self, start: Position) -> tuple[int, Iterator[Share[B]]]:
        self._batches, saved = iter(()), self._saved_snapshot(start)
        if saved and saved.done:
            opening = None if saved.opening is None else Snapshot(saved.opening)
            try:
                batches = self._read(start, saved)
                is_exact = saved.following is None or saved.following == self._following()
            except Exception:  # noqa: BLE001 - data that fails will do so again from the start
                is_exact = False
            # A state may lack something, such as a shuffle buffer, and its next batch shows that.
            if all(self._context.all_gather(is_exact)):
                self._opening, self._latest = opening, saved
                self._outline = attrs.evolve(start.outline, length=self._length())
                return saved.done, batches
            self._batches, saved = iter(()), opening or self._initial
        self._latest = self._opening = saved or self._between_epochs()
        if saved and not self._renew:
            with self._new_rng(start, self._samplers):
                self._own.load_state_dict(copy.deepcopy(saved.state))
                self._own.state_dict()  # torchdata applies a state only when it is next asked.
        return 0, self._inspected(self._read(start, None))

    def _read(self, start: Position, saved: Snapshot | None) -> Iterator[Share[B]]:
        rng = self._prepare(start)
        if start.done and self._initial is None:
            # torchdata starts the pass when it is asked for its state.
            with self._new_rng(start, self._samplers) if saved else rng:
                self._initial = Snapshot(copy.deepcopy(self._own.state_dict()))
        with rng:
            if saved:
                self._own.load_state_dict(copy.deepcopy(saved.state))
            loaded = iter(() if saved and saved.is_exhausted else self._own)
            if saved and saved.rng:
                set_host_state(saved.rng)
        self._resumed_at, self._samples_read = saved.done if saved else 0, 0
        self._is_exhausted, self._numbers_after_first = False, None
        batches = counted(loaded, rng, None, by_rows=start.is_legacy)
        self._batches = batches = self._tallied(batches, rng, saved)
        self._peeked: list[Share[B]] = []
        peeked = self._peeked
        return iter(lambda: peeked.pop() if peeked else next(batches, None), None)

    def _tallied(
        self, batches: Iterator[Share[B]], rng: IsolatedRng, saved: Snapshot | None
    ) -> Iterator[Share[B]]:
        for at, each in enumerate(batches):
            if not at and not (saved and saved.rng):
                with rng:
                    if saved and saved.later_rng:
                        set_host_state(saved.later_rng)
                    self._numbers_after_first = digest(host_state())
            self._samples_read += each.samples
            yield each
        self._is_exhausted = True

    def _following(self) -> str | None:
        """A digest of the next batch, which stays to be taken."""
        self._peeked += itertools.islice(self._batches, 0 if self._peeked else 1)
        return digest([each.batch for each in self._peeked], reads_devices=False)

    def _numbers(self) -> State:
        assert self._rng is not None
        with self._rng:
            return host_state()

    def _snapshot(self, done: int) -> Snapshot | None:
        """The loader's state now; ``None`` if a checkpoint could not hold it."""
        assert self._rng is not None
        with self._rng:
            state = self._own.state_dict()
        if not _is_plain_data(state):
            warn(
                f"The state_dict of the {type(self._own).__name__} holds more than tensors, "
                "numbers, strings, lists and dicts, so it is not saved. A resumed run will read "
                "the epoch again up to the saved position. To avoid that, use only those types."
            )
            return None
        if not done:
            return Snapshot(copy.deepcopy(state))
        now = Snapshot(copy.deepcopy(state), done, self._numbers(), is_exhausted=self._is_exhausted)
        following, opening = self._following(), self._opening and self._opening.state
        # One that draws only as it starts needs the numbers that it had then, to find its order.
        if digest(later := self._numbers()) == self._numbers_after_first:
            now = attrs.evolve(now, rng=None, later_rng=later)
        return attrs.evolve(now, following=following, opening=opening)

    def _between_epochs(self) -> Snapshot | None:
        """What the loader carries from one epoch into the next, such as its own count of them."""
        return self._snapshot(0) if self._is_exhausted and not self._renew else None

    def _saved_snapshot(self, start: Position) -> Snapshot | None:
        if start.is_repeated:
            return self._opening or self._initial
        if not start.snapshots or self.is_split != start.is_split:
            return None
        if not self.is_split:
            return start.snapshots[0]
        context = self._context
        return start.snapshots[context.rank] if start.ranks == context.world_size else None


def _is_plain_data(value: object, depth: int = 1) -> bool:
    if type(value) not in (dict, collections.OrderedDict, list, tuple):
        return type(value) in (torch.Tensor, str, bytes, int, float, bool, type(None))
    held = itertools.chain.from_iterable(parts(value) or ())
    return depth < DEEPEST and all(_is_plain_data(each, depth + 1) for each in held)
