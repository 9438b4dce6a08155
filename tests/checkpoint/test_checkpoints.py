import pathlib
import signal

import numpy as np
import pytest
import torch

from tests.support.processes import python
from tests.support.training import adam, assert_same, decay, fit, loader, net, plain_loop, sgd
from torchbay import CheckpointError, Engine

VERSION_1 = pathlib.Path(__file__).with_name("version_1.pt")


def run(function):
    return Engine(accelerator="cpu").spawn(function)[0]


def trained():
    model = net()
    plain_loop(model, loader(8, 4))
    return model


@pytest.fixture
def path(tmp_path):
    def save(worker):
        model, optimizer = worker.prepare(trained(), sgd)
        extras = {"epoch": np.int64(3), "ema": torch.ones(2)}
        worker.save(tmp_path / "a.pt", {"model": model, "optimizer": optimizer, **extras})

    run(save)
    return tmp_path / "a.pt"


def assert_refused(path, said, **others):
    model = net()
    with pytest.raises(CheckpointError, match=said):
        run(lambda worker: worker.load(path, {"model": model, **others}))
    assert_same(model.state_dict(), net().state_dict())


def test_load_fills_the_objects_and_returns_the_rest(path):
    model, ema = net(), torch.zeros(2)
    rest = run(lambda worker: worker.load(path, {"model": model, "ema": ema}))
    assert_same(model.state_dict(), trained().state_dict())
    assert (list(rest), rest["epoch"], ema.tolist()) == (["optimizer", "epoch"], 3, [1, 1])


def test_plain_torch_opens_the_file(path):
    contents = torch.load(path, weights_only=True)
    assert contents["format_version"] == 1
    assert_same(contents["model"], trained().state_dict())


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_a_truncated_file_is_refused(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    assert_refused(path, "is truncated")


def test_a_damaged_tensor_is_refused(path):
    weights = trained()[1].weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
    assert_refused(path, "damaged.*CRC")


@pytest.mark.parametrize(
    ("contents", "said"),
    [
        ({"model": {}}, "not a torchbay checkpoint"),
        ([1], "not a torchbay checkpoint"),
        ({"format_version": 2}, "version 2, which is newer"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(path, contents, said):
    torch.save(contents, path)
    assert_refused(path, said)


def test_loading_runs_no_code(path):
    class Payload:
        def __reduce__(self):
            return pathlib.Path.touch, (path.with_name("ran"),)

    torch.save(torch.load(path) | {"extra": Payload()}, path)
    assert_refused(path, "need code")
    assert not path.with_name("ran").exists()


def test_a_mismatch_changes_nothing(path):
    assert_refused(path, "Did you mean 'optimizer'", optimiser=sgd(net().parameters()))
    assert_refused(path, "it is Adam, but .* SGD", optimizer=adam(net().parameters()))
    assert_refused(path, r"groups have \[2\]", optimizer=sgd(net()[1].parameters()))
    assert_refused(path, r"shape \(3,\), but the checkpoint has \(2,\)", ema=torch.ones(3))


def test_an_object_that_refuses_its_state_is_rolled_back(path):
    class Counter:
        value = 0

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = "half loaded"
            self.value = state["value"]

    counter = Counter()
    assert_refused(path, "does not match the Counter", epoch=counter)
    assert counter.value == 0


@pytest.mark.parametrize(
    "contents", [{"x": pathlib.Path("a")}, {"x": lambda: 1}, {"format_version": 7}, {1: 2}, net()]
)
def test_what_could_not_be_loaded_is_not_saved(path, contents):
    before = path.read_bytes()
    with pytest.raises(CheckpointError):
        run(lambda worker: worker.save(path, contents))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


KILLED_WHILE_SAVING = """
import os, signal, sys, torch, torchbay
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
torchbay.Engine(accelerator="cpu").spawn(lambda w: w.save(sys.argv[1], {"x": torch.ones(9999)}))
"""


def test_a_kill_during_a_save_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    assert python("-c", KILLED_WHILE_SAVING, path, check=False).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) == 2  # It was staged here, not in the temp folder.
    run(lambda worker: worker.save(path, {}))
    assert list(path.parent.iterdir()) == [path]


def fixture_fit(folder, **options):
    """The fit that wrote the fixture, when it was given ``max_steps=4``."""
    recipe = {"optimizer": adam, "scheduler": decay, "max_epochs": 3, "checkpoint_dir": folder}
    return fit(net(), loader(10, 4), loader(5, 4), **recipe, **options)


def test_a_version_1_file_resumes(tmp_path):
    (tmp_path / "last.pt").write_bytes(VERSION_1.read_bytes())
    assert torch.load(VERSION_1)["trainer"]["step"] == 4
    (found, history), (wanted, wanted_history) = (
        fixture_fit(tmp_path, resume=True),
        fixture_fit(None),
    )
    assert_same(found, wanted, 1e-5)
    assert history == [pytest.approx(row, abs=1e-5) for row in wanted_history]
