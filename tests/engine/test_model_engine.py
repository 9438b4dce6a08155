"""Which worker's outcome reaches the caller, and what it does to the caller's model."""

import copy

import attrs
import pytest
import torch
from torch import nn

from tests.support.training import assert_same, fit, loader, net, plain_loop
from torchbay import Trainer
from torchbay.strategies import DDP
from torchbay.trainer.model_state import ModelState, plain_attributes


class Reversed(DDP):
    """Numbers the ranks as XLA may: local rank 0 is not rank 0."""

    def launch(self, config, task):
        from torchbay.launch.local import launch

        def renumbered(process):
            def connect():
                group = process.connect()
                return attrs.evolve(group, local_rank=1 - group.rank)

            return task(attrs.evolve(process, connect=connect))

        return launch(config, renumbered)[::-1]


class Rank:
    def on_fit_start(self, event):
        self.rank = event.worker.rank


@pytest.mark.slow
def test_rank_0_need_not_be_local_rank_0():
    callback, where = Rank(), {"accelerator": "cpu", "devices": 2, "strategy": Reversed()}
    found, _ = fit(net(), loader(16, 4), callbacks=[callback], **where)
    assert_same(found, plain_loop(net(), loader(16, 8)), 1e-5)
    assert callback.rank == 0
    rows = Trainer(**where).predict(nn.Identity(), list(torch.eye(3)), step=lambda _, x: x)
    assert rows.tolist() == torch.eye(3).flatten().tolist()


def test_a_model_follows_what_it_can_and_names_the_rest():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2), nn.Dropout(0.5))
    model.register_buffer("ids", torch.arange(3).expand(2, 3))
    model.register_buffer("dropped", torch.ones(1))
    own = copy.deepcopy(model)
    before = plain_attributes(own)
    own(torch.ones(1, 2))
    own[0].bias, own[2].p, own.dropped = nn.Parameter(torch.ones(5)), 0.1, None
    own.register_buffer("sparse", torch.eye(2).to_sparse())
    own.append(nn.Linear(1, 1))
    with pytest.warns(UserWarning, match=r"added or removed 3\.weight, 3\.bias.*torchrun"):
        ModelState.of(own, before, keep=True).load_into(model)
    del own[3]
    assert_same(model.state_dict(), own.state_dict())
    assert (model[2].p, model.dropped) == (0.1, None)
