"""The simulated device in two processes."""

import json

import pytest
import torch

from tests.sim import needs_the_device
from tests.support.processes import python
from tests.support.training import fit, loader, net

pytestmark = [needs_the_device, pytest.mark.slow]


def test_collectives_and_a_fit_in_a_group_that_the_script_has_made(tmp_path):
    torch.save(fit(net(), loader(16, 8)), tmp_path / "wanted.pt")
    run = ["run", "sim", "--devices", "2", "-m", "tests.sim.job"]
    finished = python("-m", "torchbay", *run, cwd=tmp_path)
    assert (finished.stdout, finished.stderr) == ("", "")  # C++ prints its warnings.


def test_the_demo():
    finished = python("-m", "torchbay", "demo", "--accelerator", "sim", "--devices", "2", "--json")
    found = json.loads(finished.stdout)
    assert found["accuracy"] >= 0.95
    assert (found["devices"], finished.stderr) == (["sim:0", "sim:1"], "")
