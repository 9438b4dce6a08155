import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from torchbay import ContractError, Engine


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


LOADERS = {
    "shuffle": lambda: DataLoader(range(12), 3, shuffle=True),
    "own generator": lambda: DataLoader(range(12), 3, shuffle=True, generator=torch.Generator()),
    "sampler": lambda: DataLoader(range(12), 3, sampler=WeightedRandomSampler([1] * 12, 12, False)),
    "no batch sampler": lambda: DataLoader(torch.arange(12).view(6, 2), None, shuffle=True),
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
