"""Parameters by name, the number of steps, logged metrics and several validation loaders."""

import contextlib
import csv
import json
import operator

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from tests.checkpoint.helpers import both_formats, load
from tests.support.training import fit, loader, net, sgd, step
from tests.trainer.test_recipes import on, trainer
from torchbay import (
    ContractError,
    CSVLogger,
    EarlyStopping,
    KeepCheckpoints,
    MisconfigurationException,
)


@both_formats
def test_names_and_saved_keys_are_those_of_the_plain_model(tmp_path, sharded):
    model, names = net(torch.nn.BatchNorm1d(8)), []
    model[0] = checkpoint_wrapper(model[0])

    def factory(parameters):
        names.extend(name for name, _ in parameters.named())
        return sgd(parameters)

    wrapped = torch.compile(model, backend="eager")
    trainer(checkpoint_dir=tmp_path, sharded_checkpoints=sharded).fit(
        wrapped, loader(4, 4), step=lambda _, batch: step(model, batch), optimizer=factory
    )
    plain = net(torch.nn.BatchNorm1d(8))
    plain.load_state_dict(load(tmp_path / "last.pt")["model"])
    assert names == [name for name, _ in plain.named_parameters()]
    assert torch.equal(plain[1].weight, model[1].weight)
    load(tmp_path / "last.pt", model=wrapped)


def announced_and_taken(batches, **options):
    steps, announced = [], []
    own = trainer(callbacks=[on(step_end=lambda event: steps.append(event.step))], **options)

    def scheduler(optimizer):
        announced.append(own.total_steps)
        return StepLR(optimizer, 1)

    own.fit(net(), batches, step=step, optimizer=sgd, scheduler=scheduler)
    return announced[0], steps[-1]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_epochs": 2, "accumulate_grad_batches": 3},
        {"max_steps": 9},
        {"max_steps": 9, "max_epochs": 1},
    ],
)
def test_total_steps_are_those_that_the_fit_takes(options, drop_last):
    assert operator.eq(*announced_and_taken(loader(14, 4, drop_last=drop_last), **options))


def test_total_steps_says_what_it_needs():
    assert announced_and_taken(lambda _: (each for each in loader(8, 4)), max_steps=3) == (3, 3)
    with pytest.raises(MisconfigurationException, match="Pass max_steps"):
        announced_and_taken(each for each in loader(8, 4))
    with pytest.raises(MisconfigurationException, match="only during a fit"):
        _ = trainer().total_steps


@pytest.mark.parametrize("stop", [None, 2, 4])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("hook", ["validation_end", "epoch_end"])
def test_a_logged_metric_reaches_everything_and_survives_a_resume(tmp_path, hook, order, stop):
    def run(**options):
        bleu = on(**{hook: lambda event: event.log({"val/bleu": [1, 3, 2, 2, 2][event.epoch]})})
        keeper = KeepCheckpoints(tmp_path / "kept", monitor="val/bleu", mode="max")
        stopper = EarlyStopping("val/bleu", mode="max", patience=2)
        callbacks = [bleu, keeper, stopper, CSVLogger(tmp_path / "log.csv")][::order]
        history = trainer(checkpoint_dir=tmp_path, callbacks=callbacks, **options).fit(
            net(),
            loader(8, 4),
            loader(4, 4),
            step=step,
            optimizer=sgd,
            scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, "max", 0.5, patience=0),
            monitor="val/bleu",
            resume=True,
        )
        return history, keeper.best_path

    if stop:
        run(max_epochs=stop // 2)
    history, best = run(max_epochs=5)
    with (tmp_path / "log.csv").open() as file:
        logged = [float(row["val/bleu"]) for row in csv.DictReader(file)]
    assert [row["val/bleu"] for row in history] == logged == [1, 3, 2, 2]
    assert best.name == "step-4.pt"
    assert torch.load(tmp_path / "last.pt")["optimizer"]["param_groups"][0]["lr"] == 0.025


def test_a_later_callback_sees_the_best_checkpoint_of_this_epoch(tmp_path):
    keeper, seen = KeepCheckpoints(tmp_path), []
    uploader = on(epoch_end=lambda _: seen.append(keeper.best_path.name))
    fit(net(), loader(4, 4), loader(4, 4), max_epochs=2, callbacks=[keeper, uploader])
    assert seen == ["step-1.pt", "step-2.pt"]


def test_a_steps_metric_reaches_later_callbacks_and_the_history_as_a_mean():
    seen = []
    callbacks = [
        on(step_end=lambda event: event.log({"train/at": event.step})),
        on(step_end=lambda event: seen.append(event.metrics["train/at"])),
    ]
    (row,) = fit(net(), loader(8, 4), callbacks=callbacks)[1]
    assert (seen, row["train/at"]) == ([1, 2], 1.5)


@pytest.mark.parametrize(
    ("hook", "name"), [("step_end", "train/at"), ("validation_end", "a"), ("epoch_end", "a")]
)
def test_a_call_that_is_made_up_on_a_resume_can_log(tmp_path, hook, name):
    def run(**options):
        seen = []
        callbacks = [
            on(**{hook: lambda event: event.save_checkpoint(tmp_path / f"{event.step}.pt")}),
            on(**{hook: lambda event: event.log({name: event.step})}),
            on(**{hook: lambda event: seen.append(event.metrics[name])}),
        ]
        options |= {"max_epochs": 2, "callbacks": callbacks}
        return fit(net(), loader(8, 4), loader(4, 4), **options)[1], seen[-2:]

    assert run() == run(resume=tmp_path / "2.pt")


@pytest.mark.parametrize(
    ("hook", "every", "steps"),
    [("epoch_end", None, "24"), ("validation_end", None, "24"), ("validation_end", 3, "23")],
)
def test_the_log_has_the_row_at_which_a_callback_raised(tmp_path, hook, every, steps):
    def prune(event):
        if event.step > 2:
            raise LookupError

    def logged(*others):
        options = {"checkpoint_dir": tmp_path, "resume": True, "validate_every": every}
        callbacks = [CSVLogger(tmp_path / "log.csv"), *others]
        with pytest.raises(LookupError) if others else contextlib.nullcontext():
            fit(net(), loader(8, 4), loader(4, 4), max_epochs=3, callbacks=callbacks, **options)
        with (tmp_path / "log.csv").open() as file:
            return "".join(row["step"] for row in csv.DictReader(file))

    assert logged(on(**{hook: prune})) == steps
    assert logged() == ("23466" if every else "246")


@pytest.mark.parametrize(
    ("hook", "metrics"),
    [
        ("fit_start", {"a": 1}),
        ("step_end", {"val/a": 1}),
        ("step_end", {"train/loss": 1}),
        ("validation_end", {"train/a": 1}),
        ("epoch_end", {"=a": 1}),
        ("epoch_end", {"a": "text"}),
        ("epoch_end", 0.5),
    ],
)
def test_what_cannot_be_logged_is_refused(hook, metrics):
    with pytest.raises(ContractError):
        fit(net(), loader(4, 4), loader(4, 4), callbacks=[on(**{hook: lambda e: e.log(metrics)})])


@pytest.mark.parametrize(
    "hook", ["fit_start", "step_end", "validation_end", "epoch_end", "fit_end"]
)
def test_metrics_are_read_only(hook):
    def write(event):
        assert json.dumps(dict(event.metrics) if hook == "step_end" else event.metrics)
        event.metrics["val/bleu"] = 1

    with pytest.raises(TypeError, match=r"read-only|item assignment"):
        fit(net(), loader(4, 4), loader(4, 4), callbacks=[on(**{hook: write})])


def test_validation_loaders_have_names():
    model, named = net(), {"news": loader(5, 4), "web": lambda _: loader(9, 4)}
    (row,) = fit(model, loader(8, 4), named)[1]
    for name, each in named.items():
        assert row[f"val/{name}/loss"] == trainer().evaluate(model, each, step=step)["loss"]


@pytest.mark.parametrize("val", [[loader(4, 4)] * 2, {}, {1: loader(4, 4)}, {"x": torch.ones(2)}])
def test_other_collections_of_loaders_are_refused_before_training(val):
    with pytest.raises(ContractError, match="loader"):
        trainer().fit(net(), loader(4, 4), val, step=pytest.fail, optimizer=sgd)
