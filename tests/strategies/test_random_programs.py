"""ddp gives one process's gradients for any program, and none where one process has none."""

import os

import pytest
import torch

from tests.strategies.programs import Program
from tests.support.processes import torchrun
from torchbay import Engine

#: By the number of ranks.
SEEDS = {2: range(0, 120, 2), 3: range(1, 120, 2)}


def rank(folder):
    programs = map(Program.draw, SEEDS[int(os.environ["WORLD_SIZE"])])
    return [
        Engine(accelerator="cpu", strategy=each.strategy, timeout=60).spawn(each.on_worker)[0]
        for each in programs
    ]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", SEEDS)
def test_gradients_are_those_of_one_process(tmp_path, ranks):
    by_rank = torchrun(f"{__name__}:rank", tmp_path, nodes=1, per_node=ranks)
    for seed, first, *others in zip(SEEDS[ranks], *by_rank, strict=True):
        program = Program.draw(seed)
        torch.testing.assert_close(
            first, program.by_hand(ranks), rtol=0, atol=1e-5, msg=lambda m, p=program: f"{p}\n{m}"
        )
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
