"""What comes back to the caller from workers that the Trainer starts."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.training import Tied, assert_same, fit, loader, plain_loop, seeded
from torchbay import CSVLogger, EarlyStopping, MisconfigurationException, Trainer


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_callers_model_and_callbacks_hold_the_result(tmp_path, strategy):
    model, stopper = seeded(Tied), EarlyStopping()
    parameters = list(model.parameters())
    callbacks = [stopper, CSVLogger(tmp_path / "log.csv")]
    found, (row,) = fit(
        model, loader(19, 4), loader(5, 2), devices=2, strategy=strategy, callbacks=callbacks
    )
    assert_same(found, plain_loop(seeded(Tied), loader(19, 8)), 1e-5)
    assert model.is_tied
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert stopper.state_dict()["best"] == row["val/loss"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 2


def test_three_right_of_seven_on_two_ranks_even_with_the_callers_own_sampler():
    right = torch.tensor([1.0, 1, 1, 0, 0, 0, 0])
    batches = DataLoader(right, 2, sampler=DistributedSampler(right, 2, 0, shuffle=False))
    found = Trainer(accelerator="cpu", devices=2).evaluate(
        torch.nn.Identity(), batches, step=lambda model, batch: {"accuracy": batch.mean()}
    )
    assert found == {"accuracy": pytest.approx(3 / 7)}


def test_a_list_that_the_step_fills_in_the_workers_is_named():
    seen = []

    def step(model, batch):
        seen.append(batch)
        return batch.mean()

    with pytest.warns(Warning, match="The step function changed seen in the worker processes"):
        Trainer(accelerator="cpu", devices=2).evaluate(
            torch.nn.Identity(), DataLoader(torch.ones(4)), step=step
        )


def test_a_url_is_not_taken_for_a_folder():
    with pytest.raises(MisconfigurationException, match="is a URL"):
        Trainer(checkpoint_dir="s3://bucket/run")
