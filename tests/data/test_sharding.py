"""Properties of the split, for any size, batch and number of ranks."""

import itertools
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torchbay.data.samplers import IndexBatches
from torchbay.data.sharding import weigh

splits = given(
    size=st.integers(1, 60), batch=st.integers(1, 9), ranks=st.integers(1, 5), data=st.data()
)


def slots(size, batch, ranks, *, accumulate=1, done=0, devices=1, **options):
    """Each rank's (indices, samples, weight, ends window, total) for each step."""
    loader = DataLoader(range(size), batch, shuffle=True, **options)
    by_rank = []
    for rank in range(ranks):
        batches = IndexBatches(
            loader, types.SimpleNamespace(rank=rank, world_size=ranks), 0, devices
        )
        by_rank.append(list(weigh(batches.turns(3, done)[1], rank, accumulate)))
        assert done or len(by_rank[-1]) == batches.steps()
    return by_rank


def steps_of(by_rank):
    return [
        [index for indices, samples, *_ in step if samples for index in indices]
        for step in zip(*by_rank, strict=True)
    ]


@splits
def test_each_index_comes_once_and_no_rank_gets_an_empty_batch(size, batch, ranks, data):
    by_rank = slots(size, batch, ranks)
    assert sorted(itertools.chain(*steps_of(by_rank))) == list(range(size))
    assert all(slot[0] for own in by_rank for slot in own)


@splits
def test_a_step_holds_what_one_rank_has_at_the_total_batch(size, batch, ranks, data):
    drop_last = data.draw(st.booleans())
    alone = steps_of(slots(size, batch * ranks, 1, drop_last=drop_last))
    assert steps_of(slots(size, batch, ranks, drop_last=drop_last)) == alone
    assert steps_of(slots(size, batch, 1, devices=ranks, drop_last=drop_last)) == alone


@splits
def test_every_sample_of_a_window_weighs_the_same(size, batch, ranks, data):
    accumulate = data.draw(st.integers(1, 4))
    steps = list(zip(*slots(size, batch, ranks, accumulate=accumulate), strict=True))
    for start in range(0, len(steps), accumulate):
        window = steps[start : start + accumulate]
        assert [step[0][3] for step in window] == [False] * (len(window) - 1) + [True]
        total = sum(slot[1] for step in window for slot in step)
        for _, samples, weight, *_ in itertools.chain(*window):
            assert weight / ranks == pytest.approx(samples / total)


@splits
def test_a_resumed_epoch_has_just_the_unseen_samples(size, batch, ranks, data):
    done = data.draw(st.integers(0, size))
    order = list(itertools.chain(*steps_of(slots(size, 1, 1))))
    assert list(itertools.chain(*steps_of(slots(size, batch, ranks, done=done)))) == order[done:]
