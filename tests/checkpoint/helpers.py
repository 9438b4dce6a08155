"""What the tests of both formats share."""

import copy

import pytest
import torch

from tests.support.training import loader, step
from torchbay import CheckpointError, Engine

both_formats = pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])


def run(function):
    return Engine(accelerator="cpu", devices=1).spawn(function)[0]


def save(path, sharded=False, **contents):
    run(lambda worker: worker.save(path, contents, sharded=sharded))
    return path


def load(path, **objects):
    return run(lambda worker: worker.load(path, objects))


def train(worker, model, optimizer, steps=2):
    """Every rank sees the same batches, so the result does not depend on how many there are."""
    for batch in loader(4 * steps, 4):
        worker.backward(step(model, worker.to_device(batch))["loss"])
        worker.step(optimizer)
        optimizer.zero_grad()


def assert_equal(found, wanted, tolerance=0.0):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def assert_refused(path, said, model, **others):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=said):
        load(path, model=model, **others)
    assert_equal(model.state_dict(), before)


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def shards_of(path):
    return sorted(path.glob("*/*.safetensors"))
