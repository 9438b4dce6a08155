import zipfile

import pytest
import torch
from torch import nn

from tests.checkpoint.helpers import assert_equal, load, save
from tests.support.training import Tied, net
from torchbay import CheckpointError
from torchbay.checkpoint import file


def assert_right_or_refused(path, damaged):
    path.write_bytes(damaged)
    try:
        source = file.FileSource(path, verify=True)
    except CheckpointError:
        return
    assert source.contents["x"].tolist() == [1, 2, 3]


def small_file(path):
    run = dict.fromkeys(["random", "scaler", "kinds"])
    file.write(path, {"torchbay": run, "x": torch.tensor([1, 2, 3])})
    return path.read_bytes()


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_an_entry_that_is_marked_as_a_folder_is_refused(tmp_path):
    data = small_file(path := tmp_path / "a.pt")
    path.write_bytes(flipped(data, data.rindex(b"archive/data/0") - 8, 4))
    with pytest.raises(CheckpointError, match="marked as a folder"):
        load(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    data = small_file(path := tmp_path / "a.pt")
    for at in range(len(data)):
        for bit in (at % 4, 4 + at % 4):
            assert_right_or_refused(path, flipped(data, at, bit))


def test_a_file_that_was_compressed_is_refused(tmp_path):
    path = save(tmp_path / "a.pt", model=net())
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(CheckpointError, match="is compressed"):
        load(tmp_path / "b.pt")


def test_only_the_slice_of_a_large_tensor_is_saved(tmp_path):
    large, model = torch.arange(1e6), nn.Module()
    model.register_buffer("part", large[5:8])
    path = save(tmp_path / "a.pt", model=model, nested=[{"column": large.view(4, -1)[:, 0]}])
    assert path.stat().st_size < 50_000
    assert load(path)["model"]["part"].tolist() == [5, 6, 7]


def test_tied_weights_are_saved_once(tmp_path):
    saved = torch.load(save(tmp_path / "a.pt", model=Tied()), weights_only=True)["model"]
    assert saved["blocks.0.0.weight"].is_set_to(saved["blocks.1.0.weight"])


def test_what_was_loaded_does_not_depend_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_BLOCK_BYTES", 1000)
    wanted, found = torch.rand(101, 33), torch.zeros(101, 33)
    path = save(tmp_path / "a.pt", filled=wanted, returned=wanted, model=net())
    rest = load(path, filled=found)
    with path.open("r+b") as stream:
        stream.write(bytes(path.stat().st_size))
    assert_equal([found, rest], [wanted, {"returned": wanted, "model": net().state_dict()}])
