"""Loaders with a state of their own resume through it."""

import io
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from torchbay import Engine
from torchbay.data.rng import host_state

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

READ = []


class Augmented:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        READ.append(index)
        return index + torch.rand(())


class Counting(IterableDataset):
    """Its values depend on the epoch, which only its state tells."""

    def __init__(self):
        self.epoch = self.next = 0

    def __iter__(self):
        while self.next < 14:
            self.next += 1
            yield Augmented()[self.next] + 100 * self.epoch
        self.epoch, self.next = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "next": self.next}

    def load_state_dict(self, state):
        vars(self).update(state)


class ShufflesAsItStarts(Counting):
    def __iter__(self):
        order = torch.randperm(14)
        while self.next < 14:
            self.next += 1
            READ.append(self.next)
            yield order[self.next - 1]
        self.next = 0


class ShufflesEachBlock(Counting):
    """It goes for some batches without a draw, and its state holds the present order."""

    left = ()

    def __iter__(self):
        while self.next < 15:
            self.left = self.left or (self.next + torch.randperm(5)).tolist()
            self.next += 1
            READ.append(self.next)
            yield torch.tensor(self.left.pop())
        self.next = 0

    def state_dict(self):
        return {"next": self.next, "left": self.left}


def torchdata(dataset, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(dataset, 4, **options)


LOADERS = {
    "torchdata, indexed": lambda: torchdata(Augmented(), shuffle=True),
    "torchdata, stream": lambda: torchdata(Counting()),
    "own": Counting,
    "own, shuffled": ShufflesAsItStarts,
    "own, shuffled in blocks": ShufflesEachBlock,
}


def run(build, stop, accumulate=1):
    """What follows the stop, in the loader itself and in a resumed one, and what that one read."""

    def two_epochs(loader):
        return (batch.tolist() for _ in range(2) for batch in loader)

    def job(worker):
        first, second = (worker.prepare_loader(build(), accumulate=accumulate) for _ in range(2))
        batches = two_epochs(first)
        list(first if stop is None else itertools.islice(batches, stop))
        file = io.BytesIO()
        torch.save(first.state_dict(), file)
        unbroken = list(batches)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        READ.clear()
        return unbroken, list(two_epochs(second)), len(READ)

    return Engine(accelerator="cpu").spawn(job)[0]


@pytest.mark.parametrize("stop", [1, 2, 4, None])
@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_it_resumes_exactly_and_is_not_read_again(build, stop):
    unbroken, resumed, read = run(build, stop)
    assert resumed == unbroken
    assert read == sum(np.size(each) for each in resumed)


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_it_resumes_in_mid_window_and_after_a_short_last_one(build, stop):
    unbroken, resumed, _ = run(build, stop, accumulate=3)
    assert resumed == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, None])
def test_it_resumes_with_loader_workers(stop):
    unbroken, resumed, _ = run(lambda: torchdata(range(14), shuffle=True, num_workers=1), stop)
    assert resumed == unbroken


def test_a_state_that_no_checkpoint_can_hold_is_replaced_by_reading_again():
    class Odd(ShufflesAsItStarts):
        def state_dict(self):
            return {"next": np.array(self.next)}

    with pytest.warns(UserWarning, match="state_dict of the Odd"):
        unbroken, resumed, read = run(Odd, 3)
    assert (resumed, read) == (unbroken, 28)


def test_a_state_of_the_previous_layout_goes_on_without_reading():
    def job(worker):
        first, second = (worker.prepare_loader(ShufflesAsItStarts()) for _ in range(2))
        batches = iter(first)
        list(itertools.islice(batches, 3))
        state = first.state_dict()
        state["snapshots"][0] |= {"rng": host_state(), "drew_at_start_only": True}
        del state["is_legacy"], state["snapshots"][0]["later_rng"]
        second.load_state_dict(state | {"version": 3, "method": {"counts_rows": False}})
        unbroken = list(batches)
        READ.clear()
        assert list(second) == unbroken
        assert len(READ) == 11

    Engine(accelerator="cpu").spawn(job)
