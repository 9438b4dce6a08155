"""A resume does what the script now says, and destroys nothing."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers

from tests.support.training import assert_same, fit, loader, net
from tests.trainer.test_recipes import on
from torchbay import CheckpointError, EarlyStopping, KeepCheckpoints

SCHEDULES = [
    lambda n: None,
    lambda n: lambda o: schedulers.CosineAnnealingLR(o, 10 * n),
    lambda n: lambda o: schedulers.StepLR(o, n, 0.5),
    lambda n: lambda o: schedulers.MultiStepLR(o, [1, 2 + n]),
    lambda n: lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / (10 * n)),
    lambda n: lambda o: schedulers.OneCycleLR(o, 0.1, 20, pct_start=0.2 * n),
    lambda n: (
        lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [n])
    ),
]
SCRIPTS = st.tuples(
    st.sampled_from([0.1, 0.05]), st.booleans(), st.sampled_from(SCHEDULES), st.integers(1, 3)
)


def options_at_each_step(script, **options):
    rate, nesterov, schedule, length = script
    seen = []

    def note(event):
        group = event.optimizer.param_groups[0]
        seen.append((event.metrics["train/lr"], group["momentum"], group["nesterov"]))

    fit(
        net(),
        loader(8, 4),
        optimizer=lambda each: torch.optim.SGD(each, rate, 0.9, nesterov=nesterov),
        scheduler=schedule(length),
        callbacks=[on(step_end=note)],
        **options,
    )
    return seen


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@settings(max_examples=60)
@given(SCRIPTS, st.data(), st.integers(1, 4))
def test_the_options_are_those_of_a_fit_that_always_had_them(tmp_path_factory, before, data, stop):
    other, kept = data.draw(SCRIPTS), data.draw(st.lists(st.booleans(), min_size=4, max_size=4))
    after = [old if is_kept else new for old, new, is_kept in zip(before, other, kept, strict=True)]
    saving = {"checkpoint_dir": tmp_path_factory.mktemp("run"), "resume": True}
    options_at_each_step(before, max_steps=stop, **saving)
    found = options_at_each_step(after, max_steps=6, **saving)
    found += options_at_each_step(after, max_steps=7, **saving)
    assert found == [
        pytest.approx(each) for each in options_at_each_step(after, max_steps=7)[stop:]
    ]


def test_a_plateau_keeps_its_reductions_under_a_new_rate(tmp_path):
    def last_rate(rate, epochs):
        fit(
            net(),
            loader(4, 4),
            loader(4, 4),
            optimizer=lambda each: torch.optim.SGD(each, rate),
            scheduler=lambda o: schedulers.ReduceLROnPlateau(o, "max", 0.5, patience=0),
            max_epochs=epochs,
            checkpoint_dir=tmp_path,
            resume=True,
        )
        return torch.load(tmp_path / "last.pt")["optimizer"]["param_groups"][0]["lr"]

    assert (last_rate(0.1, 2), last_rate(0.2, 3)) == pytest.approx((0.05, 0.05))


def harder(batches):
    return [(x * 5, y) for x, y in batches]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (loader(8, 4), torch.utils.data.DataLoader(harder(loader(8, 4).dataset), 4)),
        (list(loader(8, 4)), harder(loader(8, 4))),
        (lambda _: iter(loader(8, 4)), lambda _: iter([*loader(8, 4), *harder(loader(8, 4))])),
    ],
)
def test_other_validation_data_starts_the_scores_afresh(tmp_path, before, after):
    def run(val, epochs):
        keeper, stopper = KeepCheckpoints(tmp_path / "kept"), EarlyStopping(patience=9)
        options = {"max_epochs": epochs, "checkpoint_dir": tmp_path, "resume": True}
        history = fit(net(), loader(8, 4), val, callbacks=[keeper, stopper], **options)[1]
        return history, keeper.best_path, stopper.state_dict()["best"]

    run(before, 1)
    _, old_best, _ = run(before, 2)  # The same data gives no warning.
    with pytest.warns(UserWarning, match="validation data has changed"):
        history, best, score = run(after, 3)
    assert (best.name, score, old_best.exists()) == ("step-6.pt", history[-1]["val/loss"], True)


def test_another_batch_size_keeps_the_scores(tmp_path):
    for epochs, batch in ((1, 4), (2, 3)):
        stopper = EarlyStopping(mode="max", patience=9)
        options = {"max_epochs": epochs, "checkpoint_dir": tmp_path, "resume": True}
        fit(net(), loader(8, 4), loader(8, batch), callbacks=[stopper], **options)
    assert stopper.state_dict()["waited"] == 1


def test_only_a_runs_own_last_checkpoint_is_overwritten(tmp_path):
    early = on(step_end=lambda event: event.step == 1 and event.save_checkpoint(tmp_path / "1.pt"))
    fit(net(), loader(8, 4), max_steps=3, checkpoint_dir=tmp_path / "a", callbacks=[early])
    for folder in "ab":  # Going back within a run, and forking it.
        fit(net(), loader(8, 4), checkpoint_dir=tmp_path / folder, resume=tmp_path / "1.pt")
    before = (tmp_path / "b/last.pt").read_bytes()
    with pytest.raises(CheckpointError, match="another run"):
        fit(net(), loader(8, 4), checkpoint_dir=tmp_path / "b", resume=tmp_path / "1.pt")
    assert (tmp_path / "b/last.pt").read_bytes() == before


@pytest.mark.parametrize("moment", range(1, 8))
def test_an_interruption_after_any_rename_leaves_no_orphan(tmp_path, monkeypatch, moment):
    def run():
        keeper = KeepCheckpoints(tmp_path / "kept", best=0, last=1)
        options = {"max_epochs": 3, "checkpoint_dir": tmp_path, "resume": True}
        return fit(net(), loader(4, 4), callbacks=[keeper], **options)[0]

    def replace(*paths, left=iter(range(moment - 1)), original=os.replace):  # noqa: B008
        original(*paths)
        if next(left, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.replace", replace)
        with pytest.raises(KeyboardInterrupt):
            run()
    assert_same(run(), fit(net(), loader(4, 4), max_epochs=3)[0])
    assert [each.name for each in tmp_path.glob("kept/step-*")] == ["step-3.pt"]


def test_a_kept_file_that_the_user_has_replaced_stays(tmp_path):
    swap = on(
        step_end=lambda event: event.step == 2 and (tmp_path / "step-1.pt").write_text("mine")
    )
    fit(
        net(),
        loader(4, 4),
        max_epochs=2,
        callbacks=[swap, KeepCheckpoints(tmp_path, best=0, last=1)],
    )
    assert (tmp_path / "step-1.pt").read_text() == "mine"


def test_a_callback_that_fails_at_an_epochs_end_does_not_cost_that_epoch(tmp_path):
    calls, options = [], {"checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(ZeroDivisionError):
        fit(net(), loader(8, 4), callbacks=[on(epoch_end=lambda _: 1 / 0)], **options)
    mended = on(epoch_end=lambda event: calls.append(event.step), step_end=calls.append)
    fit(net(), loader(8, 4), callbacks=[mended], **options)
    assert calls == [2]
