"""Models that are built on the meta device, and get their values from a checkpoint."""

import pytest
import torch
from torch import nn

from tests.checkpoint.helpers import assert_equal, both_formats, run, save, train
from tests.support.training import Tied, seeded, sgd
from torchbay import MisconfigurationException


def freeze(parameter):
    parameter.grad.zero_()


def marked():
    model = Tied()
    model.count = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
    first = model.blocks[0][0]
    first.bias.has_no_decay = True
    first.weight.register_hook(torch.tril)
    first.bias.register_post_accumulate_grad_hook(freeze)
    return model


@both_formats
def test_ties_hooks_and_attributes_survive(tmp_path, sharded):
    real = seeded(marked)
    path = save(tmp_path / "a", sharded, model=real)
    with torch.device("meta"):
        empty = marked()

    def job(worker):
        for model in (real, empty):
            _, optimizer = worker.prepare(model, sgd)
            worker.load(path, {"model": model})
            train(worker, model, optimizer)
        assert empty.is_tied
        assert empty.blocks[0][0].bias.has_no_decay
        assert_equal(empty.state_dict(), real.state_dict())

    run(job)


def test_a_plain_attribute_that_stays_on_meta_is_refused():
    def build():
        with torch.device("meta"):
            model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.LSTM(2, 2))
            model[0].mask = torch.ones(2)
        return model

    def initialize(model):
        model[0].mask = torch.ones(2)

    run(lambda worker: worker.prepare(build(), initialize=initialize))
    with pytest.raises(
        MisconfigurationException, match=r"\['0.mask'\] of the Sequential are still on the meta"
    ):
        run(lambda worker: worker.prepare(build()))
