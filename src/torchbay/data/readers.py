"""One pass over an iterable, as its author wrote it, with random numbers of its own."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, default_collate

from torchbay.core.messages import warn
from torchbay.data.batches import DEEPEST, clone, count_samples, is_many
from torchbay.data.buffers import safe_to_hold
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
    yields_what_it_collates,
)
from torchbay.data.position import Position, Snapshot
from torchbay.data.rng import IsolatedRng, host_state, set_host_state
from torchbay.data.samplers import (
    generators_of,
    rank_samplers,
    tell_epoch,
    tell_loader_epoch,
    with_inner_samplers,
)
from torchbay.data.sharding import Indices, WeightedBatch
from torchbay.data.source import ShardConfig
from torchbay.distributed.digests import digest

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
        self._rng: IsolatedRng | None = None
        self._rng_after_first: str | None = None
        self._is_at_first_batch = False
        self._peeked: collections.deque[WeightedBatch[B]] = collections.deque()
        self._batches: Iterator[WeightedBatch[B]] = iter(())

    @property
    def has_started(self) -> bool:
        return self._rng is not None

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
            self._batches = map(WeightedBatch, loader, map(count_samples, loader))
            return
        if self._plain is not None:
            tell_loader_epoch(start.epoch, self._plain)
            self._loader = loader = keeping_workers(self._copy(self._plain), loader)
        seed = self._config.epoch_seed(start.seed, start.epoch)
        self._rng = rng = IsolatedRng(seed, generators_of(self._samplers))
        with rng:
            if snapshot is not None and not snapshot.done:
                loader.load_state_dict(copy.deepcopy(snapshot.state))
                loader.state_dict()  # torchdata applies a state only when it is next asked.
                rng.reseed()
        if self._plain is None:
            dataset = loader.dataset if isinstance(loader, DataLoader) else None
            tell_epoch(start.epoch, *self._samplers, loader, dataset)
        if isinstance(loader, DataLoader):
            seed_workers(loader, start.seed, start.epoch, worker_rank)
        config = self._config
        self._batches = safe_to_hold(
            self._read(rng, snapshot, counts_collated=not start.method.counts_rows),
            config.accumulate * config.devices * config.peers.world_size,
        )

    def peek(self, count: int) -> list[WeightedBatch[B]]:
        """The next batches, which stay to be taken."""
        while len(self._peeked) < count and (each := next(self._batches, None)) is not None:
            # The loader may refill these very tensors for the batch after.
            each.batch = clone(each.batch) if count > 1 else each.batch
            self._peeked.append(each)
        return list(self._peeked)[:count]

    def __iter__(self) -> Iterator[WeightedBatch[B]]:
        def peeked() -> Iterator[WeightedBatch[B]]:
            while self._peeked:
                yield self._peeked.popleft()

        return itertools.chain(peeked(), self._batches)

    def close(self) -> None:
        """Let go of the pass, and so of any loader workers."""
        self._batches = iter(())

    def snapshot(self, done: int) -> Snapshot | None:
        """The loader's state now; ``None`` if a checkpoint could not hold it."""
        with self._rng or IsolatedRng(0):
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
        is_pinned = loader.pin_memory or self._config.pinned
        if yields_what_it_collates(loader) and (is_pinned or loader.batch_sampler is not None):
            changes |= collating(loader, self._config)
        if is_indexed(loader) and is_plain(loader) and isinstance(sampler, Iterable):
            self._sampler, changes["sampler"] = sampler, self._relay
        return copy_of(loader, **changes)

    def _read(
        self, rng: IsolatedRng, snapshot: Snapshot | None, *, counts_collated: bool
    ) -> Iterator[WeightedBatch[B]]:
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
                    is_first = False
                    self._after_first(batch, resumed)
            except StopIteration:
                self.is_exhausted = True
                return
            finally:
                swap()
            samples = None
            if type(batch) is Collated:
                batch, samples = batch.batch, batch.samples if counts_collated else None
            samples = count_samples(batch) if samples is None else samples
            yield WeightedBatch(batch, samples, drawn and _indices_of(drawn(), samples))

    def _draw_indices(self) -> Callable[[], object] | None:
        """A function that gives the index of each batch in turn, where we can know it."""
        if self._sampler is None:
            return None
        to_load, to_yield = itertools.tee(self._sampler)
        self._relay.items = to_load
        return to_yield.__next__

    def _after_first(self, batch: object, resumed: Snapshot | None) -> None:
        if resumed is None:
            self._rng_after_first = digest(host_state()) if self.has_state else None
            if not self._config.has_batch_weight:
                _warn_if_miscounted(self._loader, batch)
        elif resumed.rng and resumed.drew_at_start_only:
            self._rng_after_first = digest(resumed.rng)


def _indices_of(index: object, samples: int) -> Indices:
    if type(index) is int:
        return [index] * samples
    many: Any = index if is_many(index) else ()  # Any: a list, an array or a tensor.
    return list(many) if len(many) == samples else [index] * samples


def _warn_if_miscounted(loader: object, first: object) -> None:
    """A subclass's batches are counted by their first tensor, which may not have a row for each."""
    if not isinstance(loader, DataLoader) or type(first) is Collated or not loader.batch_size:
        return
    expected = min(loader.batch_size, length_of(loader.dataset) or loader.batch_size)
    if loader.collate_fn is not default_collate and (found := count_samples(first)) != expected:
        warn(
            f"The {type(loader).__name__} has batch_size={loader.batch_size}, but its first batch "
            f"counts as {found} samples, by the length of its first tensor. If that is wrong, "
            "pass a batch_weight that gives the right number."
        )


def _is_plain_data(value: object, depth: int = 1) -> bool:
    if isinstance(value, Mapping) and type(value) in (dict, collections.OrderedDict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return depth < DEEPEST and all(_is_plain_data(each, depth + 1) for each in value)
    return type(value) in (torch.Tensor, str, bytes, int, float, bool, type(None))
