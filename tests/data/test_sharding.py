"""Properties of the split, for any size, batch and number of ranks. Here a rank is a thread."""

import concurrent.futures
import copy
import itertools
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset

from torchbay import MisconfigurationException
from torchbay.checkpoint.migrations import loader_state
from torchbay.data.batches import mover
from torchbay.data.loader import LoaderContext, LoaderHooks, PreparedLoader, shares
from torchbay.distributed.fillers import Fillers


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

    gather = all_gather


def on_ranks(ranks, job, *, devices=1):
    """Each rank's result of ``job(prepare, rank)``."""
    barrier, lock, values = threading.Barrier(ranks), threading.Lock(), [None] * ranks

    def run(rank):
        peers, move = ThreadPeers(rank, barrier, lock, values), mover(torch.device("cpu"))
        context = LoaderContext(
            peers,
            peers,
            0,
            lambda: None,
            LoaderHooks(devices),
            move,
            None,
            False,
            loader_state,
            Fillers(),
        )

        def prepare(loader, accumulate=1, shard=None, batch_weight=None):
            return PreparedLoader(
                loader, context, accumulate=accumulate, shard=shard, batch_weight=batch_weight
            )

        with lock:
            try:
                return job(prepare, rank)
            except threading.BrokenBarrierError:
                return None  # The other rank's error is the cause.
            except BaseException:
                barrier.abort()
                raise

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def weighted_batches(loader):
    return shares(loader, "ignore")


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
        own = torch.arange(self.size)[self.part]
        yield from own[torch.randperm(len(own))].tolist()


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
#: Each with the `shard` that it needs.
LOADERS = [
    *((lambda n, b, r, w, make=make: make(n, b), None) for make in WHOLE.values()),
    *((make, None if name in ("torch's", "subclass") else False) for name, make in PARTS.items()),
]


def splits(test):
    sizes = {"size": st.integers(1, 50), "batch": st.integers(1, 7), "ranks": st.integers(1, 4)}
    return settings(max_examples=40)(given(**sizes, data=st.data())(test))


@splits
def test_each_sample_comes_once_whoever_split_the_data(size, batch, ranks, data):
    make, shard = data.draw(st.sampled_from(LOADERS))

    def job(prepare, rank):
        loader = prepare(make(size, batch, rank, ranks), shard=shard)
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
    (make, shard), accumulate = data.draw(st.sampled_from(LOADERS)), data.draw(st.integers(1, 4))
    tokens = data.draw(st.sampled_from([None, lambda batch: (torch.as_tensor(batch) % 3).sum()]))
    by_rank = on_ranks(
        ranks, lambda p, rank: records(p(make(size, batch, rank, ranks), accumulate, shard, tokens))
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
    (make, shard), accumulate = data.draw(st.sampled_from(LOADERS)), data.draw(st.integers(1, 3))
    stop = data.draw(st.integers(0, size // (batch * ranks) + 1))

    def job(prepare, rank):
        first, second = (
            prepare(make(size, batch, rank, ranks), accumulate, shard) for _ in range(2)
        )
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


@splits
def test_with_no_answer_each_sample_comes_once_or_the_loader_is_refused(size, batch, ranks, data):
    make = data.draw(st.sampled_from(list(PARTS.values())))
    try:
        found = flat(on_ranks(ranks, lambda p, rank: records(p(make(size, batch, rank, ranks)))))
    except MisconfigurationException as error:
        found = list(range(size)) if "shard=False" in str(error) and ranks > 1 else None
    assert sorted(found) == list(range(size))


@splits
def test_a_resume_on_other_data_or_other_ranks_leaves_no_sample_out(size, batch, ranks, data):
    make, shard = data.draw(
        st.sampled_from([each for each in LOADERS if each[0] is not PARTS["uneven"]])
    )
    stop, now = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 3))
    is_sized = make is not PARTS["stream"] and not callable(make(1, 1, 0, 1))
    is_sized &= not isinstance(getattr(make(1, 1, 0, 1), "dataset", None), Shuffled)
    new_size = size + data.draw(st.integers(0, 3 if is_sized else 0))

    def before(prepare, rank):
        loader = prepare(make(size, batch, rank, ranks), shard=shard)
        batches = weighted_batches(loader)
        return [as_list(each) for each in itertools.islice(batches, stop)], loader.state_dict()

    def after(prepare, rank):
        loader = prepare(make(new_size, new_batch, rank, now), shard=shard)
        loader.load_state_dict(states[rank if now == ranks else 0] | {"epoch": 0})
        return records(loader)

    seen, states = zip(*on_ranks(ranks, before), strict=True)
    is_same_layout = shard is False or isinstance(make(1, 1, 0, 1), Resumable)
    new_batch = batch if is_same_layout else data.draw(st.integers(1, 7))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starts again")
        assert {*flat(seen), *flat(on_ranks(now, after))} == set(range(new_size))


def test_comparing_does_not_advance_a_sampler():
    class Counting:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(self.passes, self.passes + 4))

    found = on_ranks(2, lambda p, _: records(p(DataLoader(range(9), 2, sampler=Counting()))))
    assert flat(found) == [1, 2, 3, 4]
    once = on_ranks(2, lambda p, _: records(p(DataLoader(range(8), 2, sampler=iter(range(8))))))
    assert flat(once) == list(range(8))


def test_one_rank_may_look_at_a_batch_alone():
    def job(prepare, rank):
        loader = prepare(DataLoader(range(8), 2))
        return None if rank else next(iter(loader)).tolist()

    assert on_ranks(2, job) == [[0, 1], None]


@pytest.mark.parametrize("size", [12, 100])
def test_ranks_in_different_epochs_are_refused_until_they_name_one(size):
    def job(prepare, rank):
        loader = prepare(DataLoader(range(size), 2, shuffle=True))
        if rank == 0:
            next(iter(loader))
        with pytest.raises(MisconfigurationException, match="set_epoch"):
            list(loader)
        loader.set_epoch(0)
        return records(loader)

    assert sorted(flat(on_ranks(2, job))) == list(range(size))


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


def test_only_batches_are_compared_and_not_what_a_data_set_holds():
    def job(prepare, rank):
        source = [Part({"x": torch.eye(2).to_sparse(), "lock": threading.Lock()}), object(), "a"]
        return records(prepare(DataLoader(Part(source), 2)))

    assert flat(on_ranks(2, job)) == list(range(8))


def splits_itself(rank):
    loader = SplitsItself(range(8), 2)
    loader.rank = rank
    return loader


class Sampler(DistributedSampler):
    def __iter__(self):
        return iter([*super().__iter__()][::-1])


def diverging(rank):
    for at in range(200):
        yield torch.tensor([at + (at > 20 and [random.random() for _ in range(rank + 1)][-1])])


@pytest.mark.parametrize(
    ("make", "shard", "said"),
    [
        (lambda rank: DataLoader(range(8), 2, sampler=[rank, *range(2, 8)]), None, "samples"),
        (lambda rank: DataLoader(range(8), 2, sampler=[rank, *range(2, 8)]), True, "same seed"),
        (lambda rank: iter([(torch.ones(1), threading.Lock())]), None, "cannot be compared"),
        (splits_itself, None, "different batches"),
        (lambda rank: DataLoader(ConcatDataset([range(rank, 8, 2)])), None, "different batches"),
        (lambda rank: iter([*torch.zeros(3, 1), torch.tensor([rank])]), None, "different batches"),
        (lambda rank: [torch.ones(1)] * (20 + rank), None, "different batches"),
        (diverging, None, "By its batch 32"),
        (diverging, True, "By its batch 32"),
        (lambda rank: DataLoader(range(7), sampler=Sampler(range(7), 2, rank)), None, "pad"),
    ],
)
def test_a_doubtful_split_is_refused(make, shard, said):
    with pytest.raises(MisconfigurationException, match=f"{said}.*shard=False"):
        on_ranks(2, lambda prepare, rank: list(prepare(make(rank), shard=shard)))


@pytest.mark.parametrize(
    ("kind", "size"), [(Sampler, 8), (type("Same", (DistributedSampler,), {}), 7)]
)
def test_a_subclass_of_distributed_sampler_gives_each_sample_once(kind, size):
    def job(prepare, rank):
        return records(prepare(DataLoader(range(size), sampler=kind(range(size), 2, rank))))

    assert sorted(flat(on_ranks(2, job))) == list(range(size))


@pytest.mark.parametrize("kind", WHOLE)
def test_another_thread_gets_each_sample_once_or_is_refused(kind):
    def job(prepare, rank):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(records, prepare(WHOLE[kind](24, 4))).result()

    if kind == "list":
        assert sorted(flat(on_ranks(2, job))) == list(range(24))
    else:
        with pytest.raises(MisconfigurationException, match="another thread"):
            on_ranks(2, job)


def test_a_filler_is_not_what_the_step_made_of_its_batch():
    def job(prepare, rank):
        batches = ({"x": torch.ones(1)} for _ in range(1 + 2 * rank))
        return [each.pop("x").add_(1).item() for each in prepare(batches, shard=False)]

    assert on_ranks(2, job) == [[2, 2, 2]] * 2


class Buffered(Resumable):
    """Its state lacks the batch that it holds back."""

    def __iter__(self):
        batches = super().__iter__()
        held = next(batches, None)
        for each in batches:
            yield held
            held = each
        yield held


def test_a_state_that_lacks_a_buffer_is_not_trusted():
    def job(prepare, rank):
        first, second = (prepare(Buffered(batches_of(range(24), 2))) for _ in range(2))
        batches = iter(first)
        seen = [int(x) for each in itertools.islice(batches, 5) for x in each]
        second.load_state_dict(first.state_dict())
        return seen + [int(x) for each in second for x in each]

    assert on_ranks(1, job) == [list(range(24))]


def test_a_stream_that_the_first_release_read_on_every_rank_resumes_at_its_place():
    def job(prepare, rank):
        loader = prepare(iter(torch.arange(12).split(2)))
        loader.load_state_dict({"epoch": 0, "done": 8, "ranks": 2})
        return records(loader)

    assert flat(on_ranks(2, job)) == list(range(4, 12))
