import collections
import contextlib
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.support.backends import Recording
from torchbay import CheckpointError, ContractError, Engine, MisconfigurationException
from torchbay.data.rng import IsolatedRng


def run(function, **options):
    return Engine(accelerator="cpu", **options).spawn(function)[0]


def flat(batches):
    return [int(item) for batch in batches for item in batch]


class ShuffledStream(IterableDataset):
    def __iter__(self):
        order = torch.randperm(12).tolist()
        while order:
            random.shuffle(order)
            yield order.pop(np.random.randint(len(order)))


class Halved(DataLoader):
    """It leaves out empty parts, makes more batches than it has, and asks for its own length."""

    def __iter__(self):
        for _, batch in zip(range(len(self)), super().__iter__(), strict=True):
            yield from (part for part in batch.tensor_split(2) if len(part))


LOADERS = {
    "shuffle": lambda: DataLoader(range(12), 3, shuffle=True),
    "own generator": lambda: DataLoader(range(12), 3, shuffle=True, generator=torch.Generator()),
    "sampler": lambda: DataLoader(range(12), 3, sampler=WeightedRandomSampler([1] * 12, 12, False)),
    "no batch sampler": lambda: DataLoader(torch.arange(12).view(6, 2), None, shuffle=True),
    "function": lambda: lambda worker: iter(torch.randperm(12).split(3)),
    "subclass": lambda: Halved(range(12), 6, shuffle=True),
    "stream": lambda: DataLoader(ShuffledStream(), 3),
}


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_an_order_depends_on_seed_and_epoch_alone(build):
    def two_epochs(worker, draws=0):
        torch.rand(draws)
        before = torch.get_rng_state()
        loader = worker.prepare_loader(build())
        orders = flat(loader), flat(loader)
        assert torch.equal(torch.get_rng_state(), before)
        return orders

    first, second = run(two_epochs)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert run(lambda worker: two_epochs(worker, draws=5)) == (first, second)
    assert run(two_epochs, seed=1)[0] not in (first, second)


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_a_state_resumes_in_mid_epoch(build):
    def job(worker):
        first, second = worker.prepare_loader(build()), worker.prepare_loader(build())
        list(first)
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert flat(batches) == flat(second)
        assert flat(first) == flat(second)

    run(job)


def test_a_pass_that_is_broken_off_is_followed_by_a_whole_one():
    def job(worker):
        loader = worker.prepare_loader(DataLoader(range(7), 3))
        next(iter(loader))
        return len(loader), flat(loader)

    assert run(job) == (3, list(range(7)))


def worker_and_items(items):
    return torch.utils.data.get_worker_info().id, items


def test_batch_sampler_collate_and_persistent_workers_are_kept():
    original = DataLoader(
        "abcde",
        batch_sampler=[[4, 0], [1], [2, 3]],
        collate_fn=worker_and_items,
        num_workers=1,
        persistent_workers=True,
    )

    def job(worker):
        loader = worker.prepare_loader(original)
        return [[(batch, loader.samples) for batch in loader] for _ in range(2)]

    assert run(job) == [[((0, ["e", "a"]), 2), ((0, ["b"]), 1), ((0, ["c", "d"]), 2)]] * 2
    assert original.batch_sampler == [[4, 0], [1], [2, 3]]


@pytest.mark.parametrize("loader", [TensorDataset(torch.ones(3)), torch.ones(3), None, {"x": 1}])
def test_what_is_not_a_loader_is_refused(loader):
    with pytest.raises(ContractError, match="DataLoader"):
        run(lambda worker: worker.prepare_loader(loader))


def described(loader, **options):
    def job(worker):
        prepared = worker.prepare_loader(loader, **options)
        return [(prepared.samples, prepared.weight) for _ in prepared]

    return run(job)


def test_a_subclass_is_counted_by_what_it_yields():
    assert [samples for samples, _ in described(Halved(range(5), 4))] == [2, 2, 1]


def time_first(items):
    return torch.tensor([items] * 7)


@pytest.mark.parametrize("collate", [time_first, lambda items: [torch.ones(7) for _ in items]])
def test_a_streams_batch_is_counted_by_its_samples(collate):
    loader = DataLoader(ShuffledStream(), 9, collate_fn=collate)
    assert described(loader, accumulate=2) == [(9, 0.75), (3, 0.25)]


def test_a_subclass_that_seems_miscounted_has_no_weight():
    with pytest.raises(MisconfigurationException, match=r"batch_size=6.*batch_weight"):
        described(Halved(range(12), 6, collate_fn=time_first), accumulate=2)
    described(Halved(range(12), 6, collate_fn=time_first), batch_weight=torch.numel)


def test_batch_weight_takes_the_place_of_the_samples():
    batches = [torch.tensor([1, 2]), torch.tensor([0]), torch.tensor([9])]
    assert described(batches, accumulate=3, batch_weight=sum) == [(2, 0.25), (1, 0), (1, 0.75)]


@pytest.mark.parametrize("given", [-1, torch.nan, None, "3", torch.ones(2)])
def test_a_bad_batch_weight_is_refused(given):
    with pytest.raises(ContractError, match="batch_weight returned"):
        described([torch.ones(1)], batch_weight=lambda batch: given)


@pytest.mark.parametrize("options", [{"shard": 1}, {"accumulate": 2**63}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(MisconfigurationException, match=next(iter(options))):
        described([torch.ones(1)], **options)


def test_a_generator_is_not_read_ahead():
    def job(worker):
        buffer = torch.zeros(1)
        return flat(worker.prepare_loader(buffer.add_(1) for _ in range(20)))

    assert run(job) == list(range(1, 21))


def draws():
    spare = torch.randn(1).item()  # Each library draws normal numbers in pairs.
    return random.random(), random.gauss(0, 1), np.random.randn(), spare


def test_a_stream_and_the_steps_between_do_not_disturb_each_other():
    def job(worker, reads, steps):
        loader = iter(worker.prepare_loader(draws() for _ in range(5)))
        both = [(next(loader) if reads else None, draws() if steps else None) for _ in range(5)]
        return list(zip(*both, strict=True))

    spawn = Engine(accelerator="cpu").spawn
    ((read, stepped),) = spawn(job, True, True)
    assert (read, stepped) == (spawn(job, True, False)[0][0], spawn(job, False, True)[0][1])
    assert len({*itertools.chain(*read, *stepped)}) == 40


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1, 2, 311, 312, 313]), st.booleans())))
def test_isolated_numpy_numbers_are_those_of_two_separate_generators(turns):
    np.random.seed(1)
    inside, outside, rng = np.random.RandomState(2), np.random.RandomState(1), IsolatedRng(2)
    for is_inside, count, is_normal in turns:
        name, reference = "randn" if is_normal else "rand", inside if is_inside else outside
        with rng if is_inside else contextlib.nullcontext():
            assert (
                getattr(np.random, name)(count).tolist() == getattr(reference, name)(count).tolist()
            )


class Pinning(Recording):
    def pinned_transfers(self):
        return True


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("kind", ["shuffle", "stream", "no batch sampler"])
def test_pinning_leaves_the_batches_as_they_are(kind):
    def job(worker):
        return flat(worker.prepare_loader(LOADERS[kind]()))

    assert Engine(accelerator=Pinning()).spawn(job) == [run(job)]


def indexed(size=20, batch=4, **options):
    return DataLoader(range(size), batch, **{"shuffle": True} | options)


def listed(size=20, batch=4):
    return list(torch.arange(size).split(batch))


def resumed(before, after, seed=0):
    def start(worker):
        loader = worker.prepare_loader(before)
        return flat(itertools.islice(loader, 3)), loader.state_dict()

    def finish(worker):
        loader = worker.prepare_loader(after)
        loader.load_state_dict(state)
        return flat(loader)

    seen, state = run(start)
    return sorted(seen + run(finish, seed=seed))


@pytest.mark.parametrize(
    ("before", "after", "seed"),
    [
        (indexed(), indexed(), 1),
        (indexed(), indexed(batch=5), 0),
        (listed(), listed(batch=6), 0),
        (DataLoader(ShuffledStream(), 2), DataLoader(ShuffledStream(), 3), 1),
    ],
)
def test_a_resumed_epoch_has_each_sample_once_after_a_harmless_change(before, after, seed):
    assert resumed(before, after, seed) == sorted(flat(before))


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (indexed(), indexed(24), "had 20 samples, and now has 24"),
        (indexed(), indexed(shuffle=False), "samples or their order are different"),
        (DataLoader(range(20), 4), DataLoader(range(19, -1, -1), 4), "or their order"),
        (listed(), listed()[::-1], "or their order"),
        (listed(), listed()[:1] + listed()[:0:-1], "or their order"),
        (lambda _: iter(listed()), lambda _: iter(listed(8)), "ends after 8 samples"),
    ],
)
def test_any_other_change_starts_the_epoch_again(before, after, said):
    with pytest.warns(UserWarning, match=f"{said}.*starts again"):
        found = collections.Counter(resumed(before, after))
    assert found.total() == 12 + len(whole := flat(after(None) if callable(after) else after))
    assert set(whole) <= set(found)


class Drawing:
    """It has a cursor, and a generator inside a part."""

    def __init__(self):
        self.cursor, self.rows = 0, list(range(2000))
        self.transform = types.SimpleNamespace(rng=np.random.default_rng(0))

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.cursor += 1
        return self.rows[self.cursor] + 100 * int(self.transform.rng.integers(100))


def test_a_save_does_not_advance_a_data_set():
    def job(worker, saves):
        loader = worker.prepare_loader(DataLoader(Subset(Drawing(), range(20)), 4))
        return [(batch.tolist(), saves and loader.state_dict())[0] for batch in loader]

    assert run(lambda worker: job(worker, True)) == run(lambda worker: job(worker, False))


@pytest.mark.parametrize("kind", ["locked", "with a finalizer"])
def test_a_data_set_that_cannot_be_copied_is_still_compared(kind):
    class Rows(list):
        pass

    class Closing(Rows):
        def __del__(self):
            closed.append(id(self))

    closed, make = [], Rows if kind == "locked" else Closing
    before, after = make(range(20)), make(range(19, -1, -1))
    before.lock = after.lock = threading.Lock() if kind == "locked" else None
    with pytest.warns(UserWarning, match="or their order"):
        resumed(DataLoader(before, 4), DataLoader(after, 4))
    assert not closed


def test_a_data_set_whose_copy_cannot_be_read_is_still_compared():
    class Opened:
        def __init__(self, rows):
            self.file = rows

        def __getstate__(self):
            return {"file": None}  # It counts on a worker_init_fn.

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.file[index]

    with pytest.warns(UserWarning, match="or their order"):
        resumed(DataLoader(Opened(range(20)), 4), DataLoader(Opened(range(1, 21)), 4))


def test_a_batch_that_the_position_falls_inside_is_read_again():
    assert resumed(listed(), listed(batch=5)) == sorted([*range(20), 10, 11])


def test_an_iterator_that_cannot_start_again_is_refused():
    with pytest.raises(CheckpointError, match="Pass a function"):
        resumed(iter(listed()), iter(listed(8)))


def test_records_keep_their_own_figures_and_the_loader_has_none_after_a_pass():
    def job(worker):
        loader = worker.prepare_loader(DataLoader(range(10), 4), accumulate=2)
        records = list(loader.weighted())
        for name in ("weight", "samples", "should_step", "indices"):
            with pytest.raises(
                MisconfigurationException, match=rf"weighted\(\) and use each.{name}"
            ):
                getattr(loader, name)
            with pytest.raises(AttributeError):
                setattr(records[0], name, 1)
        next(iter(loader))
        assert loader.samples == 4
        return [(each.samples, each.weight, each.should_step) for each in records]

    assert run(job) == [(4, 0.5, False), (4, 0.5, True), (2, 1, True)]


@pytest.mark.parametrize("kind", [dict, collections.UserDict, collections.OrderedDict])
@pytest.mark.parametrize(
    "load",
    [
        list,
        lambda rows: DataLoader(rows, None, collate_fn=lambda row: row),
        lambda rows: DataLoader(rows, collate_fn=lambda rows: rows[0]),
    ],
)
def test_a_step_may_edit_its_batch(kind, load):
    rows = [kind(x=torch.ones(2), inner=types.SimpleNamespace(y=np.ones(2)), name="a")]

    def job(worker):
        for batch in worker.prepare_loader(load(rows)):
            batch["x"].zero_(), batch["inner"].y.fill(0), batch.pop("name")

    run(job)
    assert (rows[0]["x"].sum(), rows[0]["inner"].y.sum(), rows[0]["name"]) == (2, 2, "a")


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_wrapped_or_shared_data_set_sees_the_training_epoch(options):
    def job(worker):
        data = Epochs()
        train = worker.prepare_loader(DataLoader(ConcatDataset([Subset(data, [0, 1])]), **options))
        other = worker.prepare_loader(DataLoader(data, 2))
        return [(int(batch), *flat(other)) for _ in range(2) for batch in train]

    assert run(job) == [(0, 0, 0)] * 2 + [(1, 1, 1)] * 2
