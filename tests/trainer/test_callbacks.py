import csv
import io
import sys

import attrs
import pytest
import torch

from tests.support.training import assert_same, fit, loader, net, sgd, step
from torchbay import ContractError, CSVLogger, EarlyStopping, MisconfigurationException, Trainer


class Listener:
    def __init__(self):
        self.heard = []

    def on_fit_start(self, event):
        self.heard.append(("start", event.epoch, event.step, len(event.metrics)))
        with pytest.raises(attrs.exceptions.FrozenInstanceError):
            event.step = 9

    def on_step_end(self, event):
        assert event.metrics["train/loss"] > 0
        self.heard.append(("step", event.epoch, event.step, len(event.metrics)))

    def on_epoch_end(self, event):
        self.heard.append(("epoch", event.epoch, event.step, len(event.metrics)))


def test_events_come_in_order():
    listener = Listener()
    fit(net(), loader(8, 4), loader(4, 4), max_steps=3, callbacks=[listener])
    assert listener.heard == [
        ("start", 0, 0, 0),
        ("step", 0, 1, 3),
        ("step", 0, 2, 3),
        ("epoch", 0, 2, 4),
        ("step", 1, 3, 3),
        ("epoch", 1, 3, 4),
    ]


@pytest.mark.parametrize(
    ("callbacks", "said"),
    [
        ([print], "none of the methods"),
        ([Listener], "instance"),
        (Listener(), "must be a list"),
        ([type("Wrong", (), {"on_step_end": lambda self: None})()], "must be callable as"),
    ],
)
def test_what_is_not_a_callback_is_refused(callbacks, said):
    with pytest.raises(ContractError, match=said):
        Trainer(accelerator="cpu", callbacks=callbacks)


def test_a_misspelt_method_warns():
    misspelt = type("Misspelt", (), {"on_fit_start": print, "on_epoch_ends": print})
    with pytest.warns(UserWarning, match="Did you mean 'on_epoch_end'"):
        Trainer(accelerator="cpu", callbacks=[misspelt()])


def scripted(scores, stopper, **options):
    """The history of a fit whose epochs have these scores."""

    class Clock:
        def on_fit_start(self, event):
            self.epoch = event.epoch

        def on_epoch_end(self, event):
            self.epoch = event.epoch + 1

    clock = Clock()
    trainer = Trainer(accelerator="cpu", callbacks=[clock, stopper], **{"max_epochs": 6} | options)
    return trainer.fit(
        net(),
        loader(4, 4),
        step=lambda model, batch: step(model, batch) | {"score": scores[clock.epoch]},
        optimizer=sgd,
        resume="checkpoint_dir" in options,
    )


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([3, 2, 2, 1, 1, 1], {}, 6),
        ([3, 4, 5, 1, 1, 1], {}, 3),
        ([3, 4, 5, 1, 1, 1], {"mode": "max"}, 5),
        ([3, 2.9, 2.8, 1, 1, 1], {"min_delta": 0.5}, 3),
        ([torch.nan] * 6, {}, 2),
    ],
)
def test_early_stopping_can_be_used_twice(scores, options, epochs):
    stopper = EarlyStopping("train/score", patience=2, **options)
    assert [len(scripted(scores, stopper)) for _ in range(2)] == [epochs] * 2


def test_early_stopping_remembers_across_resumes(tmp_path):
    def run(**options):
        stopper = EarlyStopping("train/score", patience=2)
        return len(scripted([1, 2, 3, 4, 5, 6], stopper, checkpoint_dir=tmp_path, **options))

    assert [run(max_epochs=2), run(), run()] == [2, 3, 3]


def test_early_stopping_names_what_it_could_watch():
    with pytest.raises(MisconfigurationException, match=r"'val/loss'.*train/loss, train/accuracy"):
        fit(net(), loader(4, 4), callbacks=[EarlyStopping()])


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_log_has_a_row_for_each_epoch_across_resumes_and_fits(tmp_path):
    def run(**options):
        return fit(net(), loader(8, 4), callbacks=[CSVLogger(tmp_path / "log.csv")], **options)[1]

    run()
    run(checkpoint_dir=tmp_path, max_steps=3)
    history = run(checkpoint_dir=tmp_path, max_epochs=3, resume=True)
    logged = rows(tmp_path / "log.csv")
    assert [f"{row['epoch']}:{row['step']}" for row in logged] == ["0:2", "0:2", "1:4", "2:6"]
    assert [float(row["train/loss"]) for row in logged[1:]] == [h["train/loss"] for h in history]
    assert float(logged[0]["device/allocated_bytes"]) > 0


def test_the_log_keeps_odd_names_as_text(tmp_path):
    name = '=a,"b"\n[red]é'
    Trainer(accelerator="cpu", callbacks=[CSVLogger(tmp_path / "log.csv")]).fit(
        net(), loader(4, 4), step=lambda m, b: step(m, b) | {name: 1}, optimizer=sgd
    )
    assert rows(tmp_path / "log.csv")[0][f"train/{name}"] == "1.0"


def test_the_log_does_not_overwrite_another_file(tmp_path):
    (tmp_path / "log.csv").write_text("name,price\n")
    model = net()
    with pytest.raises(MisconfigurationException, match="is not a log"):
        fit(model, loader(4, 4), callbacks=[CSVLogger(tmp_path / "log.csv")])
    assert (tmp_path / "log.csv").read_text() == "name,price\n"
    assert_same(model.state_dict(), net().state_dict())


def test_the_bar_is_quiet_in_a_pipe_and_shows_text_on_a_terminal(capfd, monkeypatch):
    def run(**options):
        Trainer(accelerator="cpu", max_epochs=2, **options).fit(
            net(), loader(8, 4), step=lambda m, b: step(m, b) | {"[/b]": 1}, optimizer=sgd
        )

    run()
    assert capfd.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "200")
    run(progress=False)
    assert not terminal.getvalue()
    run()
    assert all(part in terminal.getvalue() for part in ("epoch 2", "step 4/4", "train/[/b]=1"))
