"""Properties of the split, for any size, batch and number of ranks. Here a rank is a thread."""

import concurrent.futures
import copy
import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset

from torchbay.data.batches import mover
from torchbay.data.loader import LoaderContext, LoaderHooks, PreparedLoader, weighted_batches


class ThreadPeers:
    """Only one thread runs at a time, because the global random state is shared."""

    def __init__(self, rank, barrier, lock, values):
        self.rank, self.world_size = rank, barrier.parties
        self._barrier, self._lock, self._values = barrier, lock, values

    def all_gather(self, value):
        self._values[self.rank] = value
        self._lock.release()
        try:
            self._barrier.wait(30)
            gathered = list(self._values)
            self._barrier.wait(30)
        finally:
            self._lock.acquire()
        return gathered


def on_ranks(ranks, job, *, devices=1):
    """Each rank's result of ``job(prepare, rank)``."""
    barrier, lock, values = threading.Barrier(ranks), threading.Lock(), [None] * ranks

    def run(rank):
        peers, move = ThreadPeers(rank, barrier, lock, values), mover(torch.device("cpu"))
        context = LoaderContext(
            peers, 0, lambda: None, LoaderHooks(devices), move, None, False, dict
        )

        def prepare(loader, accumulate=1, shard=None, batch_weight=None):
            return PreparedLoader(
                loader, context, accumulate=accumulate, shard=shard, batch_weight=batch_weight
            )

        with lock:
            try:
                return job(prepare, rank)
            except BaseException:
                barrier.abort()
                raise

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def as_list(record):
    twin = copy.copy(record)
    twin.batch = record.batch.tolist()
    return twin


def records(loader):
    return [as_list(each) for each in weighted_batches(loader)]


def steps_of(by_rank):
    return [
        [index for each in step if each.samples for index in each.batch]
        for step in zip(*by_rank, strict=True)
    ]


def flat(by_rank):
    return list(itertools.chain(*steps_of(by_rank)))


class Shuffled(IterableDataset):
    def __init__(self, size, rank=0, ranks=1):
        self.size, self.part = size, slice(rank, None, ranks)

    def __iter__(self):
        yield from torch.randperm(self.size).tolist()[self.part]


class Own(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Resumable:
    def __init__(self, batches):
        self.batches, self.next = batches, 0

    def __iter__(self):
        while self.next < len(self.batches):
            self.next += 1
            yield self.batches[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def batches_of(items, batch):
    return list(DataLoader(items, batch))


#: Loaders with all of the data, from its size and the batch size.
WHOLE = {
    "indexed": lambda size, batch: DataLoader(range(size), batch, shuffle=True),
    "subclass": lambda size, batch: Own(range(size), batch, shuffle=True),
    "stream": lambda size, batch: DataLoader(Shuffled(size), batch),
    "list": lambda size, batch: batches_of(range(size), batch),
    "generator": lambda size, batch: lambda: iter(torch.randperm(size).split(batch)),
    "stateful": lambda size, batch: Resumable(batches_of(range(size), batch)),
}
#: Loaders with one rank's part, from those and the rank and the number of ranks.
PARTS = {
    "sampler": lambda n, b, r, w: DataLoader(range(n), b, sampler=range(r, n, w)),
    "subset": lambda n, b, r, w: DataLoader(Subset(range(n), range(r, n, w)), b),
    "slice": lambda n, b, r, w: DataLoader(torch.arange(n)[r::w], b),
    "torch's": lambda n, b, r, w: DataLoader(
        range(n), b, sampler=DistributedSampler(range(n), w, 0)
    ),
    "subclass": lambda n, b, r, w: Own(range(n), b, sampler=DistributedSampler(range(n), w, 0)),
    "stream": lambda n, b, r, w: DataLoader(Shuffled(n, r, w), b),
    "uneven": lambda n, b, r, w: iter(
        batches_of(range(n * r * r // w**2, n * (r + 1) ** 2 // w**2), b)
    ),
    "list": lambda n, b, r, w: batches_of(range(r, n, w), b),
    "stateful": lambda n, b, r, w: Resumable(batches_of(range(r, n, w), b)),
}
LOADERS = [*(lambda n, b, r, w, make=make: make(n, b) for make in WHOLE.values()), *PARTS.values()]


def splits(test):
    sizes = {"size": st.integers(1, 50), "batch": st.integers(1, 7), "ranks": st.integers(1, 4)}
    return settings(max_examples=40)(given(**sizes, data=st.data())(test))


@splits
def test_each_sample_comes_once_whoever_split_the_data(size, batch, ranks, data):
    make = data.draw(st.sampled_from(LOADERS))

    def job(prepare, rank):
        loader = prepare(make(size, batch, rank, ranks))
        found = records(loader)
        assert next(iter(_lengths(loader)), len(found)) == len(found)
        return found

    by_rank = on_ranks(ranks, job)
    assert sorted(flat(by_rank)) == list(range(size))
    assert all(each.batch for own in by_rank for each in own)


def _lengths(loader):
    try:
        return [len(loader)]
    except TypeError:
        return []


@splits
def test_a_step_holds_what_one_rank_has_at_the_total_batch(size, batch, ranks, data):
    drop_last = data.draw(st.booleans())
    dropping = [lambda n, b: DataLoader(range(n), b, shuffle=True, drop_last=True)]
    make = data.draw(st.sampled_from(dropping if drop_last else list(WHOLE.values())))

    def steps(batch, ranks, devices=1):
        return steps_of(
            on_ranks(ranks, lambda p, _: records(p(make(size, batch))), devices=devices)
        )

    assert steps(batch, ranks) == steps(batch * ranks, 1) == steps(batch, 1, devices=ranks)


@splits
def test_every_sample_or_token_of_a_window_weighs_the_same(size, batch, ranks, data):
    make, accumulate = data.draw(st.sampled_from(LOADERS)), data.draw(st.integers(1, 4))
    tokens = data.draw(st.sampled_from([None, lambda batch: (torch.as_tensor(batch) % 3).sum()]))
    by_rank = on_ranks(
        ranks, lambda p, rank: records(p(make(size, batch, rank, ranks), accumulate, None, tokens))
    )
    steps = list(zip(*by_rank, strict=True))
    for start in range(0, len(steps), accumulate):
        window = steps[start : start + accumulate]
        assert [step[0].ends_window for step in window] == [False] * (len(window) - 1) + [True]
        batches = list(itertools.chain(*window))
        sizes = [int((tokens or len)(each.batch)) if each.samples else 0 for each in batches]
        wanted = [each / (sum(sizes) or 1) for each in sizes]
        assert [each.weight / ranks for each in batches] == pytest.approx(wanted)


@splits
def test_a_resumed_epoch_has_just_the_unseen_batches(size, batch, ranks, data):
    make, accumulate = data.draw(st.sampled_from(LOADERS)), data.draw(st.integers(1, 3))
    stop = data.draw(st.integers(0, size // (batch * ranks) + 1))

    def job(prepare, rank):
        first, second = (prepare(make(size, batch, rank, ranks), accumulate) for _ in range(2))
        batches = weighted_batches(first)
        taken = list(itertools.islice(batches, stop))
        state = first.state_dict()
        rest = [as_list(each) for each in batches]
        second.load_state_dict(state)
        return rest, records(second) if len(taken) == stop else []

    unbroken, resumed = zip(*on_ranks(ranks, job), strict=True)
    assert steps_of(resumed) == steps_of(unbroken)


@splits
def test_an_indexed_epoch_resumes_at_any_batch_size_and_count(size, batch, ranks, data):
    done = data.draw(st.integers(0, size))

    def before(prepare, rank):
        loader = prepare(WHOLE["indexed"](size, 1))
        batches = iter(loader)
        return [int(each) for each in itertools.islice(batches, done)], loader.state_dict()

    def after(prepare, rank):
        loader = prepare(WHOLE["indexed"](size, batch))
        loader.load_state_dict(state)
        return records(loader)

    ((seen, state),) = on_ranks(1, before)
    assert sorted(seen + flat(on_ranks(ranks, after))) == list(range(size))


@pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)
def test_shard_overrules_the_comparison(make):
    def seen(shard):
        return flat(on_ranks(2, lambda prepare, _: records(prepare(make(24, 4), shard=shard))))

    assert sorted(seen(True)) == list(range(24))
    assert sorted(seen(False)) == sorted([*range(24)] * 2)


@pytest.mark.parametrize("kind", ["indexed", "subclass", "stream", "generator"])
def test_data_that_is_a_ranks_own_has_random_numbers_of_its_own(kind):
    left, right = on_ranks(2, lambda p, _: flat([records(p(WHOLE[kind](24, 4), shard=False))]))
    assert left != right


def refilled(buffer, wrap):
    for at in range(30):
        buffer[0] = at
        yield wrap(buffer)


def collate_into_one(items, buffer=torch.zeros(1)):  # noqa: B008 - the sharing is the point
    return buffer.fill_(items[0])


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 3), (2, 1), (3, 2)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: refilled(torch.zeros(1), lambda buffer: buffer),
        lambda: refilled(np.zeros(1), lambda buffer: buffer[:]),
        lambda: refilled(np.zeros(1), torch.from_numpy),
        lambda: DataLoader(range(30), collate_fn=collate_into_one),
    ],
)
def test_a_loader_may_refill_one_buffer(make, ranks, accumulate):
    assert flat(on_ranks(ranks, lambda p, _: records(p(make(), accumulate)))) == list(range(30))


def test_streams_that_only_start_alike_are_not_split_again():
    def job(prepare, rank):
        return records(prepare(iter([*torch.zeros(3, 1), torch.tensor([rank + 1.0])])))

    assert sorted(flat(on_ranks(2, job))) == [0] * 6 + [1, 2]


def test_comparing_does_not_advance_a_sampler_or_load_a_sample():
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(self.passes, self.passes + 4))

    class Unreadable:
        def __getitem__(self, index):
            raise AssertionError

    loader = lambda data: DataLoader(data, 2, sampler=Counting())  # noqa: E731
    assert flat(on_ranks(2, lambda p, _: records(p(loader(range(9)))))) == [1, 2, 3, 4]
    on_ranks(2, lambda prepare, _: prepare(loader(Unreadable())))


class SplitsItself(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), self.rank, None, 2)


class Part:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index


def test_a_data_set_that_is_alike_on_all_ranks_is_split_without_a_warning():
    def job(prepare, rank):
        source = [Part({"x": torch.eye(2).to_sparse(), "lock": threading.Lock()}), object(), "a"]
        return records(prepare(DataLoader(Part(source), 2)))

    assert flat(on_ranks(2, job)) == list(range(8))


def splits_itself(rank):
    loader = SplitsItself(range(8), 2)
    loader.rank = rank
    return loader


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda rank: DataLoader(range(8), 2, sampler=[rank, *range(2, 8)]), "they overlap"),
        (lambda rank: DataLoader(range(8), 2, sampler=(at for at in range(8))), "cannot be copied"),
        (lambda rank: iter([(torch.ones(1), threading.Lock())]), "cannot be compared"),
        (splits_itself, "different batches"),
        (lambda rank: DataLoader(Part(f"part-{rank}.bin"), 2), "'Part.source' differs"),
        (lambda rank: DataLoader(Part(Part(torch.arange(8) + rank)), 2), "source.source' differs"),
        (lambda rank: DataLoader(ConcatDataset([Part([f"{rank}.png"])])), "datasets' differs"),
        (lambda rank: iter(np.random.default_rng(rank).permutation(40).reshape(-1, 4)), "overlap"),
    ],
)
def test_a_doubtful_split_is_warned_of(make, said):
    with pytest.warns(UserWarning, match=f"{said}.*shard=True"):
        on_ranks(2, lambda prepare, rank: list(prepare(make(rank))))


def test_a_stream_that_the_first_release_read_on_every_rank_resumes_at_its_place():
    def job(prepare, rank):
        loader = prepare(iter(torch.arange(12).split(2)))
        loader.load_state_dict({"epoch": 0, "done": 8, "ranks": 2})
        return records(loader)

    assert flat(on_ranks(2, job)) == list(range(4, 12))
