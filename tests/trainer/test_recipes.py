"""Validation, schedules, checkpoints from callbacks, and what guards a fit."""

import copy
import csv
import dataclasses
import itertools
import random

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from tests.support.training import (
    assert_same,
    decay,
    fit,
    forward,
    loader,
    net,
    samples,
    seeded,
    sgd,
    step,
)
from torchbay import (
    CheckpointError,
    ContractError,
    CSVLogger,
    EarlyStopping,
    KeepCheckpoints,
    MisconfigurationException,
    TensorBoardLogger,
    TorchbayError,
    Trainer,
)


def trainer(**options):
    return Trainer(accelerator="cpu", **options)


def on(**hooks):
    """A callback made of functions."""
    return type(
        "Callback", (), {f"on_{name}": staticmethod(each) for name, each in hooks.items()}
    )()


def token_rows(count):
    """Padded rows of very different lengths. Rows 4 to 7 are all padding."""
    x = seeded(lambda: torch.randn(count, 9, 6))
    lengths = torch.tensor([0 if 4 <= at < 8 else 1 + at * 5 % 9 for at in range(count)])
    return list(zip(x, (torch.arange(9) < lengths[:, None]).float(), strict=True))


def token_step(model, batch):
    x, mask = batch
    return (model(x).square().sum(-1) * mask).sum() / mask.sum()


def tokens(batch):
    return batch[1].sum()


def by_tokens(batch, **options):
    model, own = net(), trainer(max_epochs=2, **options)
    data = DataLoader(token_rows(22), batch)
    history = own.fit(model, data, data, step=token_step, optimizer=sgd, batch_weight=tokens)
    return model.state_dict(), history


def test_a_mean_over_tokens_is_exact_under_accumulation():
    model = net()
    optimizer = sgd(model.parameters())
    for batch in list(DataLoader(token_rows(22), 8)) * 2:
        optimizer.zero_grad()
        token_step(model, batch).backward()
        optimizer.step()
    found, history = by_tokens(2, accumulate_grad_batches=4)
    assert_same(found, model.state_dict(), 1e-6)
    everything = next(iter(DataLoader(token_rows(22), 22)))
    assert history[-1]["val/loss"] == pytest.approx(token_step(model, everything).item(), rel=1e-5)
    assert all(each.isfinite().all() for each in by_tokens(4)[0].values())


def with_rows(model, batch):
    return step(model, batch) | {"guess": model(batch[0]).argmax(1), "label": batch[1]}


def test_metrics_are_computed_over_all_rows():
    sklearn = pytest.importorskip("sklearn.metrics")
    torchmetrics = pytest.importorskip("torchmetrics.functional")

    def compute(rows):
        return {
            "f1": sklearn.f1_score(rows["label"], rows["guess"], average="macro"),
            "again": torchmetrics.f1_score(
                rows["guess"], rows["label"], "multiclass", num_classes=3, average="macro"
            ),
        }

    model, (x, y) = net(), samples(13).tensors
    (row,) = trainer().fit(
        model,
        loader(8, 4),
        loader(13, 4, shuffle=True),
        step=with_rows,
        optimizer=sgd,
        compute_metrics=compute,
    )
    wanted = sklearn.f1_score(y, model(x).argmax(1), average="macro")
    assert [row["val/f1"], row["val/again"]] == pytest.approx([wanted] * 2)
    for bad, said in [(lambda _: 0.5, "names and numbers"), (lambda _: {"loss": 1}, "returns too")]:
        with pytest.raises(ContractError, match=said):
            trainer().evaluate(model, loader(5, 4), step=with_rows, compute_metrics=bad)


def test_validation_has_its_own_step_limit_and_times():
    heard = []
    listener = on(validation_end=lambda event: heard.append((event.step, event.metrics["val/n"])))
    history = trainer(max_steps=7, validate_every=2, limit_val_batches=2, callbacks=[listener]).fit(
        net(),
        loader(12, 4),
        [torch.tensor([1.0]), torch.tensor([3.0]), torch.tensor([99.0])],
        step=step,
        val_step=lambda _, batch: {"n": batch},
        optimizer=sgd,
    )
    assert heard == [(at, 2) for at in (2, 3, 4, 6, 7)]
    assert [row["val/n"] for row in history] == [2] * 3


def test_a_steps_metrics_span_its_window():
    heard, model = [], net()
    whole = step(model, samples(7).tensors)["loss"]
    norm = nn.utils.get_total_norm(torch.autograd.grad(whole, list(model.parameters())))
    listener = on(step_end=lambda event: heard.append(dict(event.metrics)))
    fit(
        model,
        loader(7, 4),
        scheduler=decay,
        accumulate_grad_batches=2,
        gradient_clip_val=0.01,
        callbacks=[listener],
    )
    wanted = {"train/loss": whole.item(), "train/lr": 0.1, "train/grad_norm": norm.item()}
    assert {name: heard[0][name] for name in wanted} == pytest.approx(wanted)


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)


@pytest.mark.parametrize(
    ("options", "every", "halvings"),
    [
        (
            {"scheduler": lambda o: StepLR(o, 1, 0.5), "scheduler_interval": "epoch"},
            None,
            [0, 0, 1, 1, 2, 2],
        ),
        ({"scheduler": plateau}, None, [0, 0, 0, 0, 1, 1]),
        ({"scheduler": plateau}, 1, [0, 0, 1, 2, 3, 4]),
        ({"scheduler": plateau, "monitor": "train/loss"}, 1, [0, 0, 0, 0, 1, 1]),
    ],
)
def test_a_scheduler_steps_when_it_is_due(options, every, halvings):
    rates = []
    listener = on(step_end=lambda event: rates.append(event.metrics["train/lr"]))
    trainer(max_epochs=3, validate_every=every, callbacks=[listener]).fit(
        net(), loader(8, 4), loader(4, 4), step=step, optimizer=sgd, **options
    )
    assert rates == pytest.approx([0.1 / 2**each for each in halvings])


class Tally:
    def __init__(self):
        self.heard = []

    def on_step_end(self, event):
        self.heard.append(("step", event.epoch, event.step, event.metrics["train/loss"]))

    def on_validation_end(self, event):
        self.heard.append(("validation", event.epoch, event.step, event.metrics["val/loss"]))

    def on_epoch_end(self, event):
        self.heard.append(("epoch", event.epoch, event.step))

    def state_dict(self):
        return {"heard": list(self.heard)}

    def load_state_dict(self, state):
        self.heard = list(state["heard"])


def noisy_stream(worker):
    return ((x + random.random(), y) for x, y in loader(12, 4, shuffle=True))


@pytest.mark.parametrize(
    "options", [{"scheduler": plateau}, {"scheduler": decay, "scheduler_interval": "epoch"}]
)
def test_a_file_saved_at_any_event_resumes_bit_for_bit(tmp_path, options):
    def run(*callbacks, resume=False):
        model, tally = net(nn.Dropout(0.5)), Tally()
        own = trainer(max_epochs=2, validate_every=2, callbacks=[*callbacks, tally])
        history = own.fit(
            model, noisy_stream, loader(5, 4), step=step, optimizer=sgd, resume=resume, **options
        )
        return model.state_dict(), history, tally.heard

    numbers = itertools.count()
    hooks = ["fit_start", "step_end", "validation_end", "epoch_end", "fit_end"]
    saver = on(
        **dict.fromkeys(
            hooks, lambda event: event.save_checkpoint(tmp_path / f"{next(numbers)}.pt")
        )
    )
    weights, *rest = run(saver)
    assert next(numbers) == 14
    for number in range(14):
        found, *found_rest = run(resume=tmp_path / f"{number}.pt")
        assert_same(found, weights)
        assert found_rest == rest


def scored(scores, *callbacks, steps=None, resume=False, **options):
    """A fit of three steps to an epoch, validated after each with these scores."""
    now = []
    clock = on(step_end=lambda event: now.append(event.step))
    return trainer(
        max_steps=steps or len(scores), validate_every=1, callbacks=[clock, *callbacks], **options
    ).fit(
        net(),
        loader(12, 4),
        loader(4, 4),
        step=step,
        val_step=lambda *_: {"loss": scores[now[-1] - 1]},
        optimizer=sgd,
        resume=resume,
    ), now


def test_early_stopping_counts_each_validation_once():
    assert scored([1, 2, 2, 2, 2, 2, 2], EarlyStopping(patience=4))[1][-1] == 5


def test_the_best_and_last_checkpoints_are_kept_across_a_resume(tmp_path):
    def run(**options):
        keeper = KeepCheckpoints(tmp_path / "kept", best=2, last=1)
        scored([5, torch.nan, 2, 3, 1, 4, 6], keeper, checkpoint_dir=tmp_path, **options)
        return keeper.best_path.name, sorted(each.name for each in tmp_path.glob("kept/*.pt"))

    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/step-5.pt").write_text("another fit's")
    assert run(steps=2) == ("step-1.pt", ["step-1.pt", "step-2.pt", "step-5.pt"])
    assert run(resume=True) == (
        "step-5-v2.pt",
        ["step-3.pt", "step-5-v2.pt", "step-5.pt", "step-7.pt"],
    )
    assert torch.load(tmp_path / "kept/step-3.pt")["trainer"]["step"] == 3


def test_logs_drop_what_a_resume_rolled_back(tmp_path):
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def run(scores, *more, **options):
        loggers = [CSVLogger(tmp_path / "log.csv"), TensorBoardLogger(tmp_path / "board", every=2)]
        return scored(scores, *loggers, *more, **options)[0]

    run([9] * 7, on(validation_end=lambda e: e.step == 2 and e.save_checkpoint(tmp_path / "2.pt")))
    history = run([0, 0, 1, 2, 3, 4], resume=tmp_path / "2.pt")
    with (tmp_path / "log.csv").open() as file:
        rows = [(int(row["step"]), float(row["val/loss"])) for row in csv.DictReader(file)]
    assert rows == [(1, 9), (2, 9), (3, 1), (3, 1), (4, 2), (5, 3), (6, 4), (6, 4)]
    events = module.EventAccumulator(str(tmp_path / "board")).Reload()
    points = [(each.step, each.value) for each in events.Scalars("val/loss")]
    assert points == sorted([*set(rows), (2, 9)])  # The checkpoint was saved before that call.
    assert [each.step for each in events.Scalars("train/lr")] == [2, 4, 6]
    means = [each.value for each in events.Scalars("epoch/train/loss")]
    assert means == pytest.approx([row["train/loss"] for row in history])


def test_a_log_is_appended_to_and_a_foreign_header_is_shown(tmp_path):
    path, files = tmp_path / "log.csv", set()
    with pytest.MonkeyPatch.context() as patch:

        def note(event):
            if event.step > 1:
                patch.setattr(csv, "reader", None)
                files.add(path.stat().st_ino)

        watcher = on(step_end=note, fit_end=note)
        fit(net(), loader(4, 4), max_epochs=3, callbacks=[CSVLogger(path), watcher])
    assert (len(files), len(path.read_text().splitlines())) == (1, 4)
    path.write_text("epoch;step;train/loss\n0;1;0,5\n")
    with pytest.raises(MisconfigurationException, match="its header is 'epoch;step;train/loss"):
        fit(net(), loader(4, 4), callbacks=[CSVLogger(path)])


def test_the_end_is_heard_after_a_failure_but_cannot_be_saved(tmp_path):
    heard = []
    callbacks = [
        on(step_end=lambda _: 1 / 0, fit_end=lambda event: event.save_checkpoint(tmp_path / "x")),
        on(fit_end=lambda event: heard.append(event.step)),
    ]
    with pytest.raises(CheckpointError, match="the fit has failed") as caught:
        fit(net(), loader(8, 4), callbacks=callbacks)
    assert (heard, type(caught.value.__context__)) == ([1], ZeroDivisionError)


def test_a_hook_of_another_library_warns():
    with pytest.warns(UserWarning, match="Callback.on_train_batch_end is never called"):
        trainer(callbacks=[on(fit_start=print, train_batch_end=print)])


def test_a_callback_may_evaluate_without_changing_the_fit():
    model, heard = net(nn.Dropout(0.5)), []

    def look(event):
        for each in (event.model, copy.deepcopy(event.model)):
            heard.append(own.evaluate(each, loader(5, 4), step=step)["loss"])

    own = trainer(callbacks=[on(step_end=look)])
    (row,) = own.fit(model, loader(8, 4), loader(5, 4), step=step, optimizer=sgd)
    assert heard[2:] == [row["val/loss"]] * 2
    assert_same(model.state_dict(), fit(net(nn.Dropout(0.5)), loader(8, 4))[0])


def test_frozen_parts_stay_in_eval_mode():
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.Dropout())

    parts = [block().eval().requires_grad_(False), nn.BatchNorm1d(8).eval(), block().eval()]
    heard = []
    listener = on(
        step_end=lambda e: heard.append(
            [[m.training for m in p.modules()] for p in e.model[0][1:4]]
        )
    )
    fit(net(*parts), loader(4, 4), loader(4, 4), max_epochs=2, callbacks=[listener])
    fit(net(*parts).eval(), loader(4, 4), callbacks=[listener])
    frozen = [[False] * 3, [False], [True] * 3]
    assert heard == [frozen, frozen, [[True] * 3, [True], [True] * 3]]


@pytest.mark.parametrize(("options", "kept"), [({}, 3), ({"checkpoint_every": 2}, 4)])
def test_diverged_weights_never_replace_a_checkpoint(tmp_path, options, kept):
    model, factors = net(), iter([1, 1, 1, 1, torch.nan, 1])
    model.register_buffer("mask", torch.tensor(-torch.inf))
    with pytest.raises(TorchbayError, match=r"diverged: after step 6, 0\.0\.weight"):
        trainer(max_epochs=9, checkpoint_dir=tmp_path, **options).fit(
            model,
            loader(12, 4),
            step=lambda m, b: step(m, b)["loss"] * next(factors),
            optimizer=sgd,
        )
    assert torch.load(tmp_path / "last.pt")["trainer"]["step"] == kept


@dataclasses.dataclass
class Output(dict):
    """Both a dataclass and a mapping, as a Hugging Face model's output is."""


def test_a_step_may_return_a_models_own_output():
    def whole(model, batch):
        output = Output()
        output.update(loss=step(model, batch)["loss"], logits=model(batch[0]), cache=object())
        return output

    (row,) = trainer().fit(net(), loader(5, 4), loader(5, 4), step=whole, optimizer=sgd)
    assert list(row) == ["train/loss", "val/loss"]


def test_rows_that_are_not_one_for_each_sample_are_not_sorted_in_silence():
    def compute(rows):
        return {"aligned": torch.equal(rows["twice"][::2], rows["once"])}

    def both(_, batch):
        return {"once": batch, "twice": batch.repeat_interleave(2)}

    data = DataLoader(range(9), 4, shuffle=True)
    assert trainer().evaluate(net(), data, step=both, compute_metrics=compute) == {"aligned": 1}
    with pytest.raises(ContractError, match="18 rows for 9 samples"):
        trainer().predict(net(), data, step=both)


def test_a_batch_whose_samples_cannot_be_told_asks_for_a_weight():
    ragged = [[torch.ones(5, 6), torch.ones(3, 6)]]
    options = {"step": lambda model, batch: model(torch.cat(batch)).mean()}
    with pytest.raises(MisconfigurationException, match=r"count as 5 samples.*\[3\].*batch_weight"):
        trainer().evaluate(net(), ragged, **options)
    with pytest.raises(MisconfigurationException, match="count as 5 samples"):
        trainer().fit(net(), ragged, optimizer=sgd, **options)
    trainer().fit(net(), ragged, ragged, optimizer=sgd, batch_weight=len, **options)
    trainer().evaluate(net(), DataLoader(ragged[0], 2, collate_fn=list), **options)


def test_scores_of_another_metric_are_not_compared_after_a_resume(tmp_path):
    def run(mode, **options):
        keeper = KeepCheckpoints(tmp_path / "kept", mode=mode)
        stopper = EarlyStopping(mode=mode, patience=2)
        _, steps = scored([-9, 5, 1, 2, 3, 4], keeper, stopper, checkpoint_dir=tmp_path, **options)
        return steps[-1], keeper.best_path.name

    assert run("min", steps=2) == (2, "step-1.pt")
    with pytest.warns(UserWarning, match="the lowest val/loss .* now tracks the highest val/loss"):
        assert run("max", resume=True) == (6, "step-6.pt")
    assert (tmp_path / "kept/step-1.pt").exists()


def test_predictions_are_in_order_without_a_batch_size():
    data, wanted = samples(9), net()(samples(9).tensors[0])
    batched = DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 4, False))
    for each in (batched, DataLoader(list(loader(9, 2)), None, shuffle=True)):
        torch.testing.assert_close(trainer().predict(net(), each, step=forward), wanted)
    own = type("Own", (DataLoader,), {"__iter__": lambda self: DataLoader.__iter__(self)})
    with pytest.raises(MisconfigurationException, match="batches of the Own, so it cannot put"):
        trainer().predict(net(), own(data, 4, shuffle=True), step=forward)


@pytest.mark.parametrize(
    ("options", "arguments", "said"),
    [
        ({"validate_every": 2}, {}, "no val_loader"),
        ({}, {"val_step": step}, "no val_loader"),
        ({}, {"scheduler_interval": "epochs"}, "scheduler_interval='epochs'"),
        ({}, {"batch_weight": 3}, "batch_weight=3"),
        ({}, {"resume": "absent.pt"}, "absent.pt"),
        ({"shard": "yes"}, {}, "shard='yes'"),
        ({"checkpoint_dir": "a\0b"}, {}, "cannot be a path"),
        ({"checkpoint_dir": "x" * 5000}, {}, "cannot be a path"),
        ({"accumulate_grad_batches": 2**63}, {}, "accumulate_grad_batches="),
    ],
)
def test_bad_input_gets_a_short_error(options, arguments, said):
    with pytest.raises(TorchbayError, match=said) as caught:
        trainer(**options).fit(net(), loader(4, 4), step=step, optimizer=sgd, **arguments)
    assert len(str(caught.value)) < 600
