import signal

import pytest
import torch

from tests.support.processes import python, started, wait_until
from tests.support.training import assert_same, fit, loader, net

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
