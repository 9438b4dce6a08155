"""What the caller holds after a fit on several devices."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.training import Tied, assert_same, fit, loader, plain_loop, seeded
from torchbay import (
    CSVLogger,
    EarlyStopping,
    MisconfigurationException,
    Trainer,
    WorkerError,
    rank_zero_only,
)


class Export:
    def __init__(self, model):
        self.model = model

    def on_epoch_end(self, event):
        self.weights = event.worker.state_dict(self.model)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_callers_model_and_callbacks_hold_the_result(tmp_path, strategy):
    model, stopper = seeded(Tied), EarlyStopping()
    parameters = list(model.parameters())
    callbacks = [stopper, CSVLogger(tmp_path / "log.csv"), export := Export(model)]
    found, (row,) = fit(
        model, loader(19, 4), loader(5, 2), devices=2, strategy=strategy, callbacks=callbacks
    )
    assert_same(found, plain_loop(seeded(Tied), loader(19, 8)), 1e-5)
    assert_same(export.weights, found, 0)
    assert model.is_tied
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert stopper.state_dict()["best"] == row["val/loss"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 2


def test_an_evaluation_counts_each_sample_once_and_names_what_the_ranks_disagree_on():
    right, seen, calls = torch.tensor([1.0, 1, 1, 0, 0, 0, 0]), [], []

    def step(model, batch):
        seen.append(batch)
        calls.append(None)
        return {"accuracy": batch.mean()}

    batches = DataLoader(right, 2, sampler=DistributedSampler(right, 2, 0, shuffle=False))
    with pytest.warns(UserWarning, match="The step function changed seen on each rank"):
        found = Trainer(accelerator="cpu", devices=2).evaluate(
            torch.nn.Identity(), batches, step=step
        )
    assert found == {"accuracy": pytest.approx(3 / 7)}
    assert len(seen) == len(calls) == 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_with_a_collective_is_refused_if_a_rank_has_no_batch(strategy):
    workers = []

    def batches(worker):
        workers.append(worker)
        return DataLoader(torch.ones(1, 1))

    def step(model, batch):
        return workers[0].all_gather(model(batch))[0]

    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, timeout=20)
    with pytest.raises(WorkerError, match="fewer batches than ranks"):
        trainer.predict(torch.nn.Linear(1, 1), batches, step=step)


class Writer:
    def __init__(self):
        self.lock, self.steps = threading.Lock(), []

    def on_step_end(self, event):
        self.steps.append(event.step)
        if event.step == 2:
            event.request_stop()

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


def test_a_callback_that_does_not_pickle_runs_on_rank_0_and_resumes(tmp_path):
    with pytest.raises(MisconfigurationException, match=r"Writer .*`lock`.*rank_zero_only\(Writer"):
        fit(Tied(), loader(32, 4), devices=2, callbacks=[Writer()])
    first, second = Writer(), Writer()
    fit(
        Tied(), loader(32, 4), devices=2, callbacks=[rank_zero_only(first)], checkpoint_dir=tmp_path
    )
    assert first.steps == [1, 2]
    fit(Tied(), loader(32, 8), callbacks=[second], checkpoint_dir=tmp_path, resume=True)
    assert second.steps == [1, 2, 3, 4]


def test_rank_zero_only_refuses_what_needs_every_rank(tmp_path):
    class Gather:
        def on_fit_start(self, event):
            event.worker.barrier()

    class Save:
        def on_fit_start(self, event):
            event.save_checkpoint(tmp_path / "a.pt")

    with pytest.raises(MisconfigurationException, match="Pass it as it is"):
        rank_zero_only(EarlyStopping())
    with pytest.raises(MisconfigurationException, match="every rank must call save_checkpoint"):
        fit(Tied(), loader(8, 4), callbacks=[rank_zero_only(Save())])
    with pytest.raises(WorkerError, match=r"Gather.* alone, but made a collective call"):
        fit(Tied(), loader(8, 4), devices=2, callbacks=[rank_zero_only(Gather())])


def test_a_url_is_not_taken_for_a_folder():
    with pytest.raises(MisconfigurationException, match="is a URL"):
        Trainer(checkpoint_dir="s3://bucket/run")
