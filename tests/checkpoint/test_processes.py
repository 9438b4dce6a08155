"""Checkpoints that move between strategies, process counts and devices."""

import copy
import functools
import os
import shutil
import warnings

import pytest
import torch
from torch import nn

from tests.checkpoint.helpers import assert_equal, load, run, shards_of, train
from tests.support.training import Tied, adam, seeded
from torchbay import CheckpointError, Engine

pytestmark = pytest.mark.slow

FORMATS = {"file": False, "sharded": True}


def build(worker):
    model = seeded(Tied)
    model.head.register_buffer("count", torch.zeros(2))
    model.single_row = nn.Parameter(torch.ones(1, 2), requires_grad=False)  # Some ranks get none.
    return dict(zip(["model", "optimizer"], worker.prepare(model, adam), strict=True))


def state(worker, parts):
    whole = [worker.state_dict(parts["model"]), worker.state_dict(parts["optimizer"])["state"]]
    return copy.deepcopy(whole)


def go_on(worker, old, new):
    """Resume each format, train, and save it again."""
    states = []
    for name, sharded in FORMATS.items():
        parts = build(worker)
        if old:
            assert worker.load(old / name, parts) == {"rank": 0}
        train(worker, **parts)
        worker.save(new / name, parts | {"rank": worker.rank}, sharded=sharded)
        states.append(state(worker, parts))
        train(worker, **parts)
        worker.load(new / name, parts)
        assert_equal(state(worker, parts), states[-1])
    assert_equal(*states)
    return states[0]


def unbroken(rounds):
    def job(worker):
        parts = build(worker)
        for _ in range(rounds):
            train(worker, **parts)
        return state(worker, parts)

    return run(job)


def test_a_run_moves_between_strategies_and_process_counts(tmp_path):
    old, stages = None, [("single", 1), ("fsdp", 3), ("fsdp", 2), ("ddp", 2), ("single", 1)]
    for turn, (strategy, devices) in enumerate(stages, 1):
        new, engine = (
            tmp_path / str(turn),
            Engine(accelerator="cpu", devices=devices, strategy=strategy),
        )
        for found in engine.spawn(functools.partial(go_on, old=old, new=new)):
            assert_equal(found, unbroken(turn), 1e-5)
        old = new
    assert len(shards_of(tmp_path / "2" / "sharded")) == 3

    from torch.distributed import checkpoint

    wanted = load(tmp_path / "2" / "file")["model"]
    found = {"model": {key: torch.zeros_like(each) for key, each in wanted.items()}}
    reader = checkpoint.HuggingFaceStorageReader(
        str(shards_of(tmp_path / "2" / "sharded")[0].parent)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It says that it runs in a single process.
        checkpoint.load(found, storage_reader=reader, no_dist=True)
    assert_equal(found["model"], dict(wanted))


class Average:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"nested": [self.tensor]}

    def load_state_dict(self, state):
        (self.tensor,) = state["nested"]


def on_a_grid(worker, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).view(5, 7)
    layouts = [(Replicate(), Shard(0)), (Shard(0), Shard(1)), (Shard(1), Replicate())]
    saved = {str(at): distribute_tensor(whole, mesh, each) for at, each in enumerate(layouts)}
    saved["sum"] = DTensor.from_local(whole / 2, mesh, (Partial(), Replicate()))
    for name, sharded in FORMATS.items():
        worker.save(folder / name, saved | {"average": Average(saved["0"])}, sharded=sharded)
        for layout in layouts:
            found = {key: distribute_tensor(torch.zeros(5, 7), mesh, layout) for key in saved}
            average = Average(found["0"].clone())
            worker.load(folder / name, found | {"average": average})
            for each in (*found.values(), average.tensor):
                assert each.placements == layout
                assert_equal(each.full_tensor(), whole)

    with pytest.raises(CheckpointError, match="same objects under the same keys"):
        worker.save(folder / "sharded", {str(worker.rank): saved["1"]}, sharded=True)
    worker.barrier()
    if worker.is_main:  # Only one rank checks this shard, but all must hear of it.
        shard = shards_of(folder / "sharded")[-1]
        shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    worker.barrier()
    target = torch.zeros(5, 7)
    with pytest.raises(CheckpointError, match="checksum of rank-00003"):
        worker.load(folder / "sharded", {"0": target})
    assert not target.any()


def test_replicas_and_blocks_of_any_layout(tmp_path):
    Engine(accelerator="cpu", devices=4).spawn(functools.partial(on_a_grid, folder=tmp_path))


def with_a_disk_each(worker, folder):
    """Each rank's working directory stands for the disk of its own machine."""
    (folder / str(worker.rank)).mkdir()
    os.chdir(folder / str(worker.rank))
    for name, sharded in FORMATS.items():
        saves = [folder / f"{name}-{number}" for number in range(2)]
        for number, path in enumerate(saves):
            worker.save(path, {"x": torch.tensor(number + 1)}, sharded=sharded)
        duplicate, found = shutil.copytree if sharded else shutil.copy, torch.tensor(0)
        duplicate(saves[worker.rank], f"stale-{name}")
        with pytest.raises(CheckpointError, match="Ranks 0 and 1 found different checkpoints"):
            worker.load(f"stale-{name}", {"x": found})
        assert found == 0
        assert worker.load(duplicate(saves[1], f"{name}-{worker.rank}")) == {"x": 2}
        with pytest.raises(CheckpointError, match="found different checkpoints"):
            worker.load(saves[worker.rank])
        with pytest.raises(CheckpointError, match="the ranks write one checkpoint together"):
            worker.save(saves[worker.rank], {}, sharded=sharded)


class Tally(dict):
    def state_dict(self):
        return {"counts": dict(self)}

    def load_state_dict(self, state):
        self.update(state["counts"])


def with_states_that_differ(worker, folder):
    loader = worker.prepare_loader([torch.ones(1 + worker.rank)] * 2, shard=False)
    next(iter(loader))
    parts = {"loader": loader, "reordered": Tally(dict.fromkeys(["ab", "ba"][worker.rank], 1))}
    for name, sharded in FORMATS.items():
        own, found = Average(torch.tensor([1.0, worker.rank])), Average(torch.zeros(2))
        worker.save(folder / name, parts | {"own": own}, sharded=sharded)
        worker.load(folder / name, parts | {"own": found})
        assert found.tensor.tolist() == [1, worker.rank]
    with_a_disk_each(worker, folder)


def test_what_differs_between_ranks_is_saved_for_each_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Engine(accelerator="cpu", devices=2).spawn(with_states_that_differ, tmp_path)
    for name in FORMATS:
        with pytest.raises(CheckpointError, match="Average 'own' for each of 2 ranks"):
            load(tmp_path / name, own=Average(torch.zeros(2)))
        assert "own" in load(tmp_path / name, reordered=Tally(), own=None)
