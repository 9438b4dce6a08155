import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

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
        ({"optimizer": torch.optim.SGD}, "it is SGD"),
    ]:
        with pytest.raises(CheckpointError, match=said):
            noisy(tmp_path, **changes)
    assert (tmp_path / "last.pt").read_bytes() == before


def test_several_processes_refuse_a_bad_file_as_one_does(tmp_path):
    (tmp_path / "last.pt").write_text("not a checkpoint")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        noisy(tmp_path, devices=2)


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="is not a folder"):
        noisy(tmp_path / "file" / "below", callbacks=[Crash(1)])
