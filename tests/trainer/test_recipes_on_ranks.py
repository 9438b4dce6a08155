"""Two real ranks against one. One torchrun job runs every case."""

import importlib.util
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.strategies.harness import refusal
from tests.support.processes import LOOPBACK, torchrun
from tests.support.training import assert_same, fit, forward, loader, net, samples, sgd, step
from tests.trainer.test_fine_tuning import announced_and_taken
from tests.trainer.test_recipes import by_tokens, on, plateau, trainer, with_rows
from torchbay import CheckpointError, KeepCheckpoints

pytestmark = pytest.mark.slow


def streamed(batch, folder=None, dropout=0.0, callbacks=(), **options):
    model = net(nn.Dropout(dropout))
    own = trainer(
        max_epochs=2, validate_every=2, checkpoint_dir=folder, callbacks=callbacks, **options
    )
    history = own.fit(
        model,
        lambda worker: iter(loader(19, batch, shuffle=True)),
        loader(9, batch),
        step=with_rows,
        optimizer=sgd,
        scheduler=plateau,
        compute_metrics=lambda rows: {"rows": len(rows["label"])},
        resume=bool(folder),
    )
    return model.state_dict(), history


def counted(count, extra=lambda: None, **options):
    """The samples that the step saw on this rank."""
    seen = []

    def counting(model, batch):
        extra()
        output = step(model, batch) | step(model, batch)
        seen.append(len(batch[0]))
        return output

    trainer(**options).evaluate(net(), loader(count, 4), step=counting)
    return sum(seen)


def all_reduce(*_):
    torch.distributed.all_reduce(torch.ones(1))
    return {}


def own_validation(**options):
    def refusing(model, batch):
        assert options
        return step(model, batch)

    own = trainer(**options)
    val = lambda worker: iter(loader(4 + worker.rank, 2, shuffle=True))  # noqa: E731
    return own.fit(net(), loader(4, 2), val, step=refusing, optimizer=sgd)


class Tally:
    total = 0

    def on_epoch_end(self, event):
        self.total += 1 + event.worker.rank

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def tallied(folder, epochs):
    options = {"max_epochs": epochs, "checkpoint_dir": folder / "tallied", "resume": True}
    fit(net(), loader(4, 2), callbacks=[tally := Tally()], **options)
    return tally.total


def step_losses(batch):
    heard = []
    listener = on(step_end=lambda e: heard.append(e.metrics.over_ranks(e.worker)["train/loss"]))
    streamed(batch, callbacks=[listener])
    return heard


def rank(folder):
    keeper = KeepCheckpoints(folder / "kept")
    streamed(2, folder / "stopped", 0.5, max_steps=3)
    seen = {
        "tokens": by_tokens(2, accumulate_grad_batches=2),
        "stream": streamed(2, callbacks=[keeper]),
        "fsdp": streamed(
            2,
            strategy="fsdp",
            gradient_clip_val=1e9,
            callbacks=[on(step_end=lambda e: e.worker.is_main and dict(e.metrics))],
        ),
        "step losses": step_losses(2),
        "unbroken": streamed(2, None, 0.5),
        "resumed": streamed(2, folder / "stopped", 0.5),
        "counted": [counted(9), counted(3)],
        "sharded": [counted(9, strategy="fsdp"), counted(3, strategy="fsdp")],
        "collective": refusal(lambda: counted(9, all_reduce)),
        "synced metric": refusal(
            lambda: trainer().evaluate(
                net(), loader(9, 2), step=with_rows, compute_metrics=all_reduce
            )
        ),
        "own validation": refusal(own_validation),
        "own validation, said": own_validation(val_shard=False),
        "total": announced_and_taken(loader(14, 2), max_epochs=2, accumulate_grad_batches=3),
        "logged": streamed(2, callbacks=[on(epoch_end=lambda e: e.log({"a": e.worker.rank}))])[1],
        "tallies": [tallied(folder, epochs) for epochs in (1, 2)],
        "squeezed": trainer().evaluate(
            net(),
            loader(3, 2),
            step=lambda model, batch: {"y": batch[1].squeeze(), "x": batch[0].squeeze()},
            compute_metrics=lambda rows: {name: len(each) for name, each in rows.items()},
        ),
        "idle": trainer(shard=False).predict(
            net(), lambda w: DataLoader(list(samples(5))[: 5 * w.rank], 2), step=forward
        ),
    }
    return seen | {"best": keeper.best_path, "folder": folder}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return torchrun(f"{__name__}:rank", tmp_path_factory.mktemp("ranks"), nodes=1, per_node=2)


def assert_same_fit(found, wanted, tolerance=1e-5):
    assert_same(found[0], wanted[0], tolerance)
    assert found[1] == [pytest.approx(row, abs=tolerance, rel=0) for row in wanted[1]]


def test_fits_are_those_of_one_process(by_rank):
    for seen in by_rank:
        assert_same_fit(seen["tokens"], by_tokens(8))
        assert_same_fit(seen["stream"], streamed(4))
        assert_same_fit(seen["fsdp"], streamed(4))
        assert seen["step losses"] == pytest.approx(step_losses(4), abs=1e-5)
        assert seen["best"].exists()


def test_a_stream_resumes_bit_for_bit(by_rank):
    assert_same_fit(by_rank[1]["resumed"], by_rank[1]["unbroken"], 0)


def test_no_metric_counts_a_sample_twice(by_rank):
    for name in ("counted", "sharded"):
        assert [seen[name] for seen in by_rank] == [[5, 3], [4, 0]]
    for seen in by_rank:
        assert "count one twice" in seen["collective"]
        assert "sync_on_compute=False" in seen["synced metric"]
        assert seen["squeezed"] == {"x": 3, "y": 3}


def test_validation_data_that_differs_is_refused_before_the_first_step(by_rank):
    assert "val_shard" in by_rank[0]["own validation"]
    assert "val/loss" in by_rank[0]["own validation, said"][0]


def test_the_ranks_agree_on_the_steps_and_on_logged_metrics(by_rank):
    assert [(seen["total"], seen["logged"][0]["a"]) for seen in by_rank] == [((4, 4), 0.5)] * 2


def test_each_rank_resumes_with_its_own_callback_state(by_rank):
    assert [seen["tallies"] for seen in by_rank] == [[1, 2], [2, 4]]
    with pytest.raises(CheckpointError, match="Tally had another state on each of 2 ranks"):
        tallied(by_rank[0]["folder"], 3)


def test_a_rank_may_have_an_empty_data_set(by_rank):
    torch.testing.assert_close(by_rank[0]["idle"], net()(samples(5).tensors[0]))


CELL = """
import torch, torchbay
torchbay.Trainer(accelerator="cpu", devices=2, max_epochs=2).fit(
    torch.nn.Linear(1, 1), [torch.ones(1, 1)] * 4,
    step=lambda model, batch: model(batch).sum(), optimizer=torch.optim.SGD,
)
"""


@pytest.mark.skipif(not importlib.util.find_spec("ipykernel"), reason="needs ipykernel")
def test_the_bar_shows_in_a_notebook(tmp_path):
    from jupyter_client.manager import KernelManager

    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.start_kernel(env=os.environ | LOOPBACK)
    client = kernel.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        heard = []
        client.execute_interactive(CELL, output_hook=heard.append, timeout=300)
        assert "step 4/4" in "".join(each["content"].get("text", "") for each in heard), heard
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
