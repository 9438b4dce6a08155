import collections
import json
import math
import os
import pathlib
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.checkpoint.helpers import (
    assert_equal,
    assert_refused,
    both_formats,
    load,
    names_in,
    run,
    save,
    shards_of,
)
from tests.support.training import Tied, adam, net, seeded
from torchbay import CheckpointError
from torchbay.checkpoint import shard_writer, storage
from torchbay.checkpoint.manifest import decode, encode, read_manifest, write_manifest


def filled(value):
    model = net()
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "_SHARD_TENSORS", 2)
    return save(tmp_path / "a", sharded=True, model=filled(1), epoch=3)


@both_formats
@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")  # torch 2.14 says so.
def test_tensors_of_every_kind_come_back(tmp_path, sharded):
    grid = torch.arange(12.0).view(3, 4)
    tensors = {
        "types": [grid.to(each) for each in (torch.bfloat16, torch.bool, torch.int8, torch.cfloat)],
        "views": (grid, grid, grid.t(), grid[1], grid[:, 1], grid[0].expand(2, 4)),
        "conjugate": (grid * 1j).conj(),
        "small": {0: torch.tensor(2.5), 1: torch.empty(0, 3)},
        "sparse": grid.to_sparse(),
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }
    assert_equal(load(save(tmp_path / "a", sharded, **tensors)), tensors)


_KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just("tensor")
_LEAVES = (
    _KEYS
    | st.floats()
    | st.binary(max_size=4)
    | st.complex_numbers()
    | st.sampled_from([torch.bfloat16, torch.device("cuda", 1), torch.Size([2]), {1}, -math.inf])
)


def _containers(parts):
    pairs = st.dictionaries(_KEYS | st.tuples(_KEYS), parts, max_size=3)
    lists = st.lists(parts, max_size=3)
    return lists | lists.map(tuple) | pairs | pairs.map(collections.OrderedDict)


@settings(max_examples=60)
@given(st.recursive(_LEAVES, _containers, max_leaves=8))
def test_plain_data_keeps_its_types_through_json(value):
    text = json.dumps(encode(value), allow_nan=False)
    assert repr(decode(json.loads(text), None)) == repr(value)


def test_a_scheduler_and_tied_weights_come_back(tmp_path):
    def build():
        model = Tied()
        milestones = torch.optim.lr_scheduler.MultiStepLR(adam(model.parameters()), [2, 2, 5])
        return {"model": model, "scheduler": milestones}

    saved, found = seeded(build), build()
    load(save(tmp_path / "a", True, **saved), **found)
    assert_equal(found["model"].state_dict(), saved["model"].state_dict())
    assert found["model"].is_tied
    assert repr(found["scheduler"].milestones) == "Counter({2: 2, 5: 1})"


def test_a_model_that_was_not_asked_for_is_not_read(path):
    assert list(load(path)) == ["model", "epoch"]
    assert load(path, epoch=None) == {"epoch": 3}
    assert_equal(load(path, model=None)["model"], filled(1).state_dict())


def test_each_missing_damaged_or_mixed_shard_is_refused(path):
    others = shards_of(save(path.with_name("b"), sharded=True, model=filled(2), epoch=3))
    mixed = 0
    for shard, other in zip(shards_of(path), others, strict=True):
        data = shard.read_bytes()
        shard.unlink()
        assert_refused(path, shard.name, net())
        for damaged in (data[:-1], data + b"0", data[:-1] + bytes([data[-1] ^ 1])):
            shard.write_bytes(damaged)
            assert_refused(path, shard.name, net())
        if other.read_bytes() != data:
            shutil.copy(other, shard)
            assert_refused(path, "another save", net())
            mixed += 1
        shard.write_bytes(data)
    assert mixed >= 2
    assert load(path, model=net()) == {"epoch": 3}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text[:-9], "damaged"),
        (lambda text: text.replace('["epoch", 3]', '["epoch", 4]'), "checksum of manifest"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer"),
        (lambda text: "[{}]", "not torchbay's"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_a_damaged_manifest_is_refused(path, change, said):
    manifest = path / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    assert_refused(path, said, net())


def test_a_moved_and_reformatted_folder_with_stray_files_opens(path):
    moved, model = path.rename(path.with_name("moved")), net()
    text = json.dumps(json.loads((moved / "manifest.json").read_text()), indent=2, sort_keys=True)
    (moved / "manifest.json").write_text(text, "utf-8-sig", newline="\r\n")
    shards_of(moved)[0].with_name("stray.safetensors").write_text("?")
    load(moved, model=model)
    assert_equal(model.state_dict(), filled(1).state_dict())
    assert load(save(moved, sharded=True, epoch=4)) == {"epoch": 4}


@both_formats
def test_a_tensor_that_was_overwritten_is_refused(tmp_path, sharded):
    path = save(tmp_path / "a", sharded, model=filled(1))
    file = shards_of(path)[0] if sharded else path
    file.write_bytes(file.read_bytes().replace(torch.ones(8).numpy().tobytes(), bytes(32)))
    assert_refused(path, "checksum|CRC", net())


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (pathlib.Path("a"), "need code"),
        (cyclic(), "RecursionError"),
        (torch.ones(1, dtype=torch.complex128), r"x, which is a torch\.complex128 tensor"),
        (torch.ones(1, device="meta"), "meta device"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(path, value, said):
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(CheckpointError, match=said):
        save(path, sharded=True, x=value)
    assert sorted(path.parent.rglob("*")) == before


def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = sorted(path.parent.rglob("*"))
    monkeypatch.setattr("os.fsync", full)
    for target in (path, path.with_name("new")):
        with pytest.raises(CheckpointError, match="No space left"):
            save(target, sharded=True, model=filled(2))
    assert sorted(path.parent.rglob("*")) == before
    assert load(path, model=net()) == {"epoch": 3}


def test_a_second_save_takes_the_place_of_the_first(path):
    save(path, sharded=True, epoch=4)
    assert (load(path), len(names_in(path)), names_in(path.parent)) == ({"epoch": 4}, 2, ["a"])


@both_formats
def test_random_numbers_go_on_from_the_save(tmp_path, sharded):
    def draws(worker):
        worker.save(tmp_path / "a", {}, sharded=sharded)
        first = torch.rand(3)
        worker.load(tmp_path / "a")
        return first, torch.rand(3)

    assert_equal(*run(draws))


@both_formats
def test_a_container_that_is_not_filled_is_refused(tmp_path, sharded):
    path = save(tmp_path / "a", sharded, average={"w": [torch.ones(1)]}, options={"lr": 0.1})
    assert load(path, options={"lr": 0.5})["options"] == {"lr": 0.1}
    with pytest.raises(CheckpointError, match="cannot fill the dict given as 'average'"):
        load(path, average={"w": [torch.zeros(1)]})


@pytest.mark.parametrize("shape", [[6], [10**15], [1], [2, 1]])
def test_a_manifest_whose_blocks_do_not_fill_a_shape_is_refused(tmp_path, shape):
    manifest = read_manifest(path := save(tmp_path / "a", sharded=True, t=torch.ones(2)))
    manifest["contents"]["dict"][1][1]["tensor"][1] = shape
    write_manifest(path, manifest)
    with pytest.raises(CheckpointError, match="do not fill the shape"):
        load(path)


def test_a_huge_manifest_is_refused_unread(path):
    os.truncate(path / "manifest.json", 2**32)
    assert_refused(path, "has over 1073741824 bytes", net())


def test_shards_stay_while_they_are_being_loaded(tmp_path):
    class Interrupting:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            save(path, sharded=True, x=torch.zeros(2))
            assert not storage.remove(path)

    path, found = save(tmp_path / "a", True, first=Interrupting(), x=torch.ones(2)), torch.zeros(2)
    load(path, first=Interrupting(), x=found)
    assert found.tolist() == [1, 1]
    assert len(names_in(save(path, sharded=True))) == 2
