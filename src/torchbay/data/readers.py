"""One pass over an iterable, as its author wrote it, with random numbers of its own."""

import collections
import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, default_collate

from torchbay.core.messages import warn
from torchbay.data.batches import DEEPEST, clone, count_samples, is_many
from torchbay.data.dataloaders import (
    AnyDataLoader,
    Collated,
    Relay,
    collating,
    copy_of,
    has_state,
    is_indexed,
    is_plain,
    keeping_workers,
    length_of,
    seed_workers,
    with_inner_datasets,
    yields_what_it_collates,
)
from torchbay.data.position import Position, Snapshot
from torchbay.data.rng import IsolatedRng, host_state, set_host_state
from torchbay.data.samplers import (
    generators_of,
    rank_samplers,
    tell_loader_epoch,
    with_inner_samplers,
)
from torchbay.data.sharding import Indices, Share
from torchbay.data.source import ShardConfig
from torchbay.data.weights import miscount
from torchbay.distributed.digests import digest
from torchbay.distributed.trees import parts

B = TypeVar("B")


class Reader(Generic[B]):
    """Reads and counts the batches of one loader, a pass at a time."""

    def __init__(self, loader: Iterable[B], config: ShardConfig) -> None:
        self._config = config
        #: Any: it may have any of several optional methods.
        self._loader: Any = loader
        self._samplers: list[object] = []
        #: For a plain loader without a batch size: its sampler, which we draw from ourselves.
        self._sampler: Iterable[object] | None = None
        self._relay = Relay()
        #: A loader that iterates as torch's does. Its copy has no state, so each pass has its own.
        self._plain = loader if isinstance(loader, DataLoader) and is_plain(loader) else None
        if isinstance(loader, DataLoader):
            self._loader = self._copy(loader)
        self.has_state = has_state(loader)
        self.is_exhausted = False
        #: The state that the loader had before it first went on from mid-epoch.
        self.initial: Snapshot | None = None
        self.rng: IsolatedRng | None = None
        self._rng_after_first: str | None = None
        self._is_at_first_batch = False
        self._peeked: collections.deque[Share[B]] = collections.deque()
        self._batches: Iterator[Share[B]] = iter(())

    @property
    def is_unsettled(self) -> bool:
        """Whether its state would be that of a later place, or not enough to go on from.

        It may have read batches that have not been taken yet. And until its second batch, it is
        not known whether it draws random numbers for each batch or only as it starts.
        """
        return bool(self._peeked) or self._is_at_first_batch

    def open(self, start: Position, snapshot: Snapshot | None, *, worker_rank: int) -> None:
        """Start a pass, at the epoch's start or at `snapshot`."""
        loader = self._loader
        self._peeked.clear()
        self.is_exhausted = False
        if type(loader) in (list, tuple):
            self._batches = map(Share, loader, map(count_samples, loader))
            for first in self.peek(1):
                first.doubt = miscount(first.batch, first.samples, None)
            return
        if self._plain is not None:
            tell_loader_epoch(start.epoch, self._plain, self._config)
            self._loader = loader = keeping_workers(self._copy(self._plain), loader)
        seed = self._config.epoch_seed(start.seed, start.epoch)
        self.rng = rng = IsolatedRng(seed, generators_of(self._samplers))
        with rng:
            if snapshot is not None and not snapshot.done:
                loader.load_state_dict(copy.deepcopy(snapshot.state))
                loader.state_dict()  # torchdata applies a state only when it is next asked.
                rng.reseed()
        if self._plain is None:
            dataset = loader.dataset if isinstance(loader, DataLoader) else None
            listeners = [*self._samplers, loader, *with_inner_datasets(dataset)]
            self._config.tell_epoch(start.epoch, listeners)
        if isinstance(loader, DataLoader):
            seed_workers(loader, start.seed, start.epoch, worker_rank)
        if self.has_state and start.done and self.initial is None:
            # torchdata starts the pass when it is asked for its state.
            with IsolatedRng(seed, generators_of(self._samplers)) if snapshot else rng:
                self.initial = Snapshot(copy.deepcopy(loader.state_dict()))
        self._batches = self._read(rng, snapshot, counts_collated=not start.method.counts_rows)

    def peek(self, count: int) -> list[Share[B]]:
        """The next batches, which stay to be taken."""
        with contextlib.suppress(ReferenceError):  # The pass has been dropped.
            while len(self._peeked) < count and (each := next(self._batches, None)) is not None:
                self._peeked.append(each)
        return list(self._peeked)[:count]

    def __iter__(self) -> Iterator[Share[B]]:
        peeked, batches = self._peeked, self._batches
        if not self.has_state:
            return itertools.chain([peeked.popleft() for _ in range(len(peeked))], batches)
        # A snapshot peeks in mid-pass.
        return iter(lambda: peeked.popleft() if peeked else next(batches, None), None)

    def close(self) -> None:
        """Let go of the pass, and so of any loader workers, once its batches are dropped."""
        self._batches = weakref.proxy(self._batches) if self.has_state else iter(())

    def snapshot(self, done: int) -> Snapshot | None:
        """The loader's state now; ``None`` if a checkpoint could not hold it."""
        with self.rng or IsolatedRng(0):
            state, rng = self._loader.state_dict(), host_state()
        if not _is_plain_data(state):
            warn(
                f"The state_dict of the {type(self._loader).__name__} holds more than tensors, "
                "numbers, strings, lists and dicts, so it is not saved. A resumed run will read "
                "the epoch again up to the saved position. To avoid that, use only those types."
            )
            return None
        if not done:
            return Snapshot(copy.deepcopy(state))
        is_quiet = digest(rng) == self._rng_after_first
        return Snapshot(copy.deepcopy(state), done, rng, is_quiet, self.is_exhausted)

    def _copy(self, loader: AnyDataLoader) -> AnyDataLoader:
        changes = rank_samplers(loader, self._config.peers)
        sampler = changes.get("sampler", loader.sampler)
        self._samplers = with_inner_samplers(
            sampler, changes.get("batch_sampler", loader.batch_sampler)
        )
        if yields_what_it_collates(loader):
            changes |= collating(loader, self._config)
        if is_indexed(loader) and is_plain(loader) and isinstance(sampler, Iterable):
            self._sampler, changes["sampler"] = sampler, self._relay
        return copy_of(loader, **changes)

    def _read(
        self, rng: IsolatedRng, snapshot: Snapshot | None, *, counts_collated: bool
    ) -> Iterator[Share[B]]:
        resumed = snapshot if snapshot is not None and snapshot.done else None
        with rng:
            if resumed is not None:
                self._loader.load_state_dict(copy.deepcopy(resumed.state))
            drawn = self._draw_indices()
            batches = iter(() if resumed is not None and resumed.is_exhausted else self._loader)
            # One that shuffles as it starts needs the numbers that it had then, to find its order.
            if resumed is not None and resumed.rng and not resumed.drew_at_start_only:
                set_host_state(resumed.rng)
        swap, is_first = rng.swap, True
        while True:
            swap()
            try:
                batch = next(batches)
                self._is_at_first_batch = is_first and resumed is None
                if is_first:
                    self._note_first_numbers(resumed)
            except StopIteration:
                self.is_exhausted = True
                return
            finally:
                swap()
            if type(batch) is Collated:
                batch, counted = batch.batch, batch.samples if counts_collated else None
            else:  # The loader may refill it for the batch after, or give it again.
                batch, counted = clone(batch), None
            samples = count_samples(batch) if counted is None else counted
            each = Share(batch, samples, drawn and _indices_of(drawn(), samples))
            if is_first and counted is None and resumed is None and counts_collated and not drawn:
                each.doubt = miscount(batch, samples, _batch_size(self._loader))
            is_first = False
            yield each

    def _draw_indices(self) -> Callable[[], object] | None:
        """A function that gives the index of each batch in turn, where we can know it."""
        if self._sampler is None:
            return None
        to_load, to_yield = itertools.tee(self._sampler)
        self._relay.items = to_load
        return to_yield.__next__

    def _note_first_numbers(self, resumed: Snapshot | None) -> None:
        if resumed is None:
            self._rng_after_first = digest(host_state()) if self.has_state else None
        elif resumed.rng and resumed.drew_at_start_only:
            self._rng_after_first = digest(resumed.rng)


def _indices_of(index: object, samples: int) -> Indices:
    if type(index) is int:
        return [index] * samples
    many: Any = index if is_many(index) else ()  # Any: a list, an array or a tensor.
    return list(many) if len(many) == samples else [index] * samples


def _batch_size(loader: object) -> int | None:
    """That of the first batch, for a subclass whose collate function may lay it out in any way."""
    if not isinstance(loader, DataLoader) or loader.collate_fn is default_collate:
        return None
    return loader.batch_size and min(
        loader.batch_size, length_of(loader.dataset) or loader.batch_size
    )


def _is_plain_data(value: object, depth: int = 1) -> bool:
    if type(value) not in (dict, collections.OrderedDict, list, tuple):
        return type(value) in (torch.Tensor, str, bytes, int, float, bool, type(None))
    held = itertools.chain.from_iterable(parts(value) or ())
    return depth < DEEPEST and all(_is_plain_data(each, depth + 1) for each in held)
