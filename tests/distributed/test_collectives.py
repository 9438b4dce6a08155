"""Three real processes. One launch observes everything, because a launch takes seconds."""

import os
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.backends import Recording
from torchbay import CheckpointError, Engine, MisconfigurationException

RANKS = 3


def counted(worker, loader, **options):
    prepared = worker.prepare_loader(loader, **options)
    return [(batch.tolist(), prepared.samples, prepared.weight) for batch in prepared]


def refusal(error, function, *args):
    with pytest.raises(error) as caught:
        function(*args)
    return str(caught.value)


def buffers_of(rank):
    """Large ones travel alone, and in place if their memory allows."""
    values = torch.arange(2.0**18).view(512, 512) + rank
    return {
        "small": values[0].clone(),
        "large": values.clone(),
        "transposed": values.clone().T,
        "as_bytes": values.double(),
        "conjugate": (values * 1j).conj(),
        "alone_of_its_type": torch.tensor(rank == 0),
    }


def observe(worker, backend, folder):
    rank, mine = worker.rank, torch.tensor([float(worker.rank)])
    for size in range(0, 160, 3):  # Short values travel in another way, if all ranks' are short.
        assert worker.all_gather(b"\0" * (size + rank)) == [bytes(size + r) for r in range(RANKS)]
    holder = torch.nn.Module()
    for name, buffer in buffers_of(rank).items():
        holder.register_buffer(name, buffer)
    torch.testing.assert_close(dict(worker.prepare(holder).named_buffers()), buffers_of(0))
    seen = {
        "place": (rank, worker.local_rank, worker.world_size, worker.is_main, os.getpid()),
        "backend": (worker.distributed_backend, list(backend.calls)),
        "first draw": torch.rand(1).item(),
        "reduced": [worker.all_reduce(mine, op).item() for op in ("mean", "sum", "min", "max")],
        "input": mine.item(),
        "gathered": [each.tolist() for each in worker.all_gather(torch.ones(rank))],
        "broadcast": worker.broadcast({"from": rank}, src=2),
        "metrics": worker.sync_metrics({"m": [1.0, 4.0, torch.nan][rank]}, weight=[2, 1, 0][rank]),
        "addresses": {each.laddr.ip for each in psutil.Process().net_connections()},
        "dtype": torch.get_default_dtype(),
    }
    with worker.main_first():
        if worker.is_main:
            time.sleep(0.2)
            (folder / "made").touch()
        seen["main went first"] = (folder / "made").exists()

    own = [torch.tensor([rank, number]) for number in range([5, 3, 0][rank])]
    seen["list"] = counted(worker, own, shard=False)
    seen["stream"] = counted(worker, iter(own), shard=False)
    seen["later draw"] = torch.rand(1).item()
    sampler = DistributedSampler(range(7), shuffle=True)
    seen["sampler"] = counted(worker, DataLoader(range(7), 2, sampler=sampler))
    wrong = DataLoader(range(7), sampler=DistributedSampler(range(7), 2, 0))
    seen["wrong sampler"] = refusal(MisconfigurationException, worker.prepare_loader, wrong)
    seen["unequal"] = refusal(
        MisconfigurationException, worker.prepare, torch.nn.Linear(1, rank + 1)
    )
    seen["save"] = refusal(CheckpointError, worker.save, folder / "made" / "x.pt", {"a": 1})
    worker.save(folder / "0.pt", {"a": rank})
    seen["load"] = refusal(CheckpointError, worker.load, folder / f"{rank // 2}.pt")
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    backend = Recording()
    torch.set_default_dtype(torch.float64)
    try:
        by_rank = Engine(accelerator=backend, devices=RANKS).spawn(
            observe, backend, folder=tmp_path_factory.mktemp("shared")
        )
    finally:
        torch.set_default_dtype(torch.float32)
    return {key: [each[key] for each in by_rank] for key in by_rank[0]}


def test_results_come_by_rank_and_the_caller_is_rank_0(seen):
    assert [each[:4] for each in seen["place"]] == [(r, r, RANKS, r == 0) for r in range(RANKS)]
    assert len({each[4] for each in seen["place"]}) == RANKS
    assert seen["place"][0][4] == os.getpid()


def test_setup_environment_runs_before_the_group_is_made(seen):
    assert (
        seen["backend"] == [("gloo", [("setup_environment", torch.device("cpu"), False)])] * RANKS
    )


def test_collectives(seen):
    assert seen["reduced"] == [[1, 3, 0, 2]] * RANKS
    assert seen["input"] == [0, 1, 2]
    assert seen["gathered"] == [[[], [1], [1, 1]]] * RANKS
    assert seen["broadcast"] == [{"from": 2}] * RANKS
    assert seen["metrics"] == [{"m": 2.0}] * RANKS
    assert all(seen["main went first"])


def test_a_local_job_uses_loopback_only(seen):
    assert set().union(*seen["addresses"]) in ({"127.0.0.1"}, {"::1"})


def test_workers_have_the_callers_default_type(seen):
    assert seen["dtype"] == [torch.float64] * RANKS


def test_ranks_start_alike_and_then_draw_their_own_numbers(seen):
    assert (len(set(seen["first draw"])), len(set(seen["later draw"]))) == (1, RANKS)


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_uneven_iterables_neither_hang_nor_lose_a_sample(seen, kind):
    real = [[batch for batch, samples, _ in own if samples] for own in seen[kind]]
    assert real == [[[0, n] for n in range(5)], [[1, n] for n in range(3)], []]
    weights = [[weight for *_, weight in own] for own in seen[kind]]
    assert weights == [[1.5, 1.5, 1.5, 3, 3], [1.5, 1.5, 1.5, 0, 0], [0] * 5]


def test_a_distributed_sampler_is_neither_split_again_nor_padded(seen):
    indices = [index for own in seen["sampler"] for batch, n, _ in own if n for index in batch]
    assert sorted(indices) == list(range(7))
    assert all("num_replicas=2" in each for each in seen["wrong sampler"])


def test_models_that_differ_are_refused_on_every_rank(seen):
    assert all("Build the same model" in each for each in seen["unequal"])


def test_a_failed_save_or_load_raises_on_every_rank(seen):
    assert all("cannot be written" in each for each in seen["save"])
    assert all("1.pt cannot be read" in each for each in seen["load"])
