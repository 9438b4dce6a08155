import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.processes import python, started, wait_until
from tests.support.training import adam, assert_same, decay, fit, loader, net, samples
from torchbay import CheckpointError


class Augmented:
    def __len__(self):
        return 18

    def __getitem__(self, index):
        x, y = samples(18)[index]
        return x + torch.rand(1) + random.random() + np.random.rand(), y


class Crash:
    def __init__(self, step):
        self.step = step

    def on_step_end(self, event):
        if event.step == self.step:
            raise ZeroDivisionError


def noisy(folder, workers=0, **options):
    train = DataLoader(Augmented(), 4, shuffle=True, num_workers=workers)
    recipe = {"optimizer": adam, "scheduler": decay, "max_epochs": 3, "resume": bool(folder)}
    return fit(net(nn.Dropout(0.5)), train, loader(5, 4), checkpoint_dir=folder, **recipe | options)


def assert_identical(found, wanted):
    assert_same(found[0], wanted[0])
    assert found[1] == wanted[1]


@pytest.mark.parametrize("stops", [[2], [5], [7], [1, 6, 10, 10, 14], [15]])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, stops):
    for stop in stops:
        noisy(tmp_path, max_steps=stop)
    assert_identical(noisy(tmp_path), noisy(None))


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"accumulate_grad_batches": 2}, {"precision": "16-mixed"}]
)
def test_so_does_one_that_crashed(tmp_path, options):
    with pytest.raises(ZeroDivisionError):
        noisy(
            tmp_path,
            checkpoint_every=4,
            callbacks=[Crash(5 + 4 * ("workers" in options))],
            **options,
        )
    assert torch.load(tmp_path / "last.pt", weights_only=True)["trainer"]["step"] in (4, 8)
    assert_identical(noisy(tmp_path, **options), noisy(None, **options))


@pytest.mark.parametrize("limit", [{"max_steps": 7}, {"max_steps": 5}, {}])
def test_resuming_a_finished_run_repeats_its_result(tmp_path, limit):
    assert_identical(noisy(tmp_path, **limit), noisy(tmp_path, **limit))


def test_a_checkpoint_is_never_overwritten_or_half_used(tmp_path):
    noisy(tmp_path, max_steps=2)
    before = (tmp_path / "last.pt").read_bytes()
    for changes, said in [
        ({"resume": False}, "resume=True"),
        ({"scheduler": None}, "with a scheduler"),
        ({"optimizer": torch.optim.SGD}, "it is SGD"),
    ]:
        with pytest.raises(CheckpointError, match=said):
            noisy(tmp_path, **changes)
    assert (tmp_path / "last.pt").read_bytes() == before


def test_several_processes_get_a_bad_file_refused_before_launch(tmp_path):
    (tmp_path / "last.pt").write_text("not a checkpoint")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        noisy(tmp_path, devices=2)


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="is not a folder"):
        noisy(tmp_path / "file" / "below", callbacks=[Crash(1)])


TERMINATED = """
import pathlib, sys, time
from tests.support.training import fit, loader, net

class Slow:
    def on_step_end(self, event):
        if event.step >= 3:
            pathlib.Path(sys.argv[1], "ready").touch()
            time.sleep(0.5)

fit(net(), loader(4000, 4), devices=sys.argv[2], checkpoint_dir=sys.argv[1], callbacks=[Slow()])
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_finishes_the_step_and_saves(tmp_path, devices):
    with started("-c", TERMINATED, tmp_path, devices) as process:
        assert wait_until((tmp_path / "ready").exists, 120)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    saved = torch.load(tmp_path / "last.pt", weights_only=True)
    steps = saved["trainer"]["step"]
    assert 3 <= steps < 20
    assert_same(saved["model"], fit(net(), loader(4000, 4 * devices), max_steps=steps)[0], 1e-5)


TERMINATED_ON_ONE_RANK = """
import os, signal, sys, torch
from tests.support.training import loader, net, sgd, step
from torchbay import Trainer

def until_the_fortieth(model, batch):
    model.steps += 1
    if model.steps == 40 and torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(model, batch)

model = net()
model.steps = 0
trainer = Trainer(accelerator="cpu", devices=2, checkpoint_dir=sys.argv[1])
trainer.fit(model, loader(4000, 4), step=until_the_fortieth, optimizer=sgd)
"""


@pytest.mark.slow
def test_sigterm_on_one_rank_stops_quick_steps_soon_with_no_callback(tmp_path):
    with started("-c", TERMINATED_ON_ONE_RANK, tmp_path) as process:
        assert process.wait(120) == 1  # The script itself was not told to end.
    assert 40 <= torch.load(tmp_path / "last.pt", weights_only=True)["trainer"]["step"] <= 55


@pytest.mark.slow
def test_sigterm_on_one_rank_in_the_last_step_ends_every_rank(tmp_path):
    script = TERMINATED_ON_ONE_RANK.replace("loader(4000, 4)", "loader(320, 4)")
    said = python("-c", script, tmp_path, check=False).stderr
    assert "was ended by SIGTERM" in said
    assert "Ranks that had returned" not in said
    assert torch.load(tmp_path / "last.pt", weights_only=True)["trainer"]["step"] == 40
