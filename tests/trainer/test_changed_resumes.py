"""A resume does what the script now says, and destroys nothing."""

import collections
import os
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.training import assert_same, fit, loader, net, samples, sgd, step
from tests.trainer.test_recipes import on, trainer
from torchbay import CheckpointError, EarlyStopping, KeepCheckpoints, TorchbayError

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


@pytest.mark.parametrize("later", [(3, 0), (4, 1)])
def test_another_batch_size_or_seed_keeps_the_scores(tmp_path, later):
    for epochs, (batch, seed) in enumerate([(4, 0), later], start=1):
        stopper, val = EarlyStopping(mode="max", patience=9), loader(8, batch, shuffle=True)
        options = {"max_epochs": epochs, "checkpoint_dir": tmp_path, "resume": True}
        fit(net(), loader(8, 4), val, callbacks=[stopper], seed=seed, **options)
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


def test_a_fork_deletes_no_file_of_its_parent(tmp_path):
    def run(folder, epochs, resume):
        keeper = KeepCheckpoints(tmp_path / "kept")
        options = {"checkpoint_dir": tmp_path / folder, "callbacks": [keeper], "resume": resume}
        fit(net(), loader(4, 4), loader(4, 4), max_epochs=epochs, **options)
        return keeper.best_path

    parents = run("parent", 1, False)
    assert run("fork", 1, parents) == parents
    assert run("fork", 2, True).name == "step-2.pt"
    assert [parents, run("fork", 3, True)] == sorted(tmp_path.glob("kept/*.pt"))


def test_a_new_schedule_keeps_what_the_optimizer_has_counted(tmp_path):
    class Counting(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__([{"params": parameters, "count": 0}])

        def step(self):
            self.param_groups[0]["count"] += 1

    for steps in (2, 5):
        options = {"scheduler": SCHEDULES[1](steps), "checkpoint_dir": tmp_path, "resume": True}
        fit(net(), loader(8, 4), optimizer=Counting, max_steps=steps, **options)
    assert torch.load(tmp_path / "last.pt")["optimizer"]["param_groups"][0]["count"] == 5


def test_a_rate_that_the_first_release_saved_is_kept(tmp_path):
    options = {"checkpoint_dir": tmp_path, "resume": True}
    halving = on(step_end=lambda event: event.optimizer.param_groups[0].update(lr=0.05))
    fit(net(), loader(8, 4), max_steps=1, callbacks=[halving], **options)
    saved = torch.load(tmp_path / "last.pt")
    del saved["trainer"]["hyperparameters"]
    torch.save(saved, tmp_path / "last.pt")
    with pytest.warns(UserWarning, match="saved lr of group 0"):
        fit(net(), loader(8, 4), max_steps=2, **options)
    assert torch.load(tmp_path / "last.pt")["optimizer"]["param_groups"][0]["lr"] == 0.05


class Numbers(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        info = get_worker_info()
        return iter(torch.arange(12).chunk(info.num_workers)[info.id] if info else range(12))


def seen_in(batches, folder, seen, *, has_total=False, **options):
    def note(model, batch):
        seen.extend(batch.tolist())
        return model(torch.ones(6)).sum()

    own = trainer(checkpoint_dir=folder, **options)
    cycle = (lambda o: schedulers.OneCycleLR(o, 0.1, own.total_steps)) if has_total else None
    own.fit(net(), batches, step=note, optimizer=sgd, scheduler=cycle, resume=True)


UNEVEN = torch.arange(12).split([1, 2, 4, 5])


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: DataLoader(Numbers(), 2, num_workers=2), lambda: DataLoader(Numbers(), 2)),
        (
            lambda: DataLoader(Numbers(), 2, num_workers=2),
            lambda: DataLoader(Numbers(), 4, num_workers=2),
        ),
        (lambda: list(UNEVEN), lambda: [UNEVEN[at] for at in (1, 0, 3, 2)]),
    ],
)
def test_another_order_starts_the_epoch_again(tmp_path, before, after):
    seen_in(before(), tmp_path, [], max_steps=2)
    with pytest.warns(UserWarning, match="another order"):
        seen_in(after(), tmp_path, seen := [])
    assert sorted(seen) == list(range(12))


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_loader_that_rejects_its_state_is_read_again(tmp_path):
    seen = []
    seen_in(StatefulDataLoader(range(12), 2), tmp_path, seen, max_steps=3)
    seen_in(StatefulDataLoader(range(12), 2, num_workers=1), tmp_path, seen)
    assert seen == list(range(12))


def test_total_steps_is_refused_for_an_epoch_of_another_length(tmp_path):
    seen_in(DataLoader(range(12), 2), tmp_path, [], has_total=True)
    with pytest.raises(CheckpointError, match=r"had 6 steps and now has 3.*max_steps"):
        seen_in(DataLoader(range(12), 4), tmp_path, [], has_total=True, max_epochs=3)
    seen_in(DataLoader(range(12), 4), tmp_path, seen := [], has_total=True, max_steps=9)
    assert seen == list(range(12))


def test_a_fit_that_outruns_total_steps_is_saved_and_refused(tmp_path):
    batches, seen = DataLoader(Numbers(), 4, num_workers=2), []
    with pytest.raises(TorchbayError, match=r"total_steps=3.*max_steps"):
        seen_in(batches, tmp_path, seen, has_total=True)
    seen_in(batches, tmp_path, seen, has_total=True, max_steps=4)
    assert sorted(seen) == list(range(12))


@pytest.mark.parametrize("mode", [True, False])
def test_a_part_that_a_callback_thaws_resumes_in_its_mode(tmp_path, mode):
    def run(folder, epochs):
        model = net(torch.nn.Dropout())
        model[0].eval().requires_grad_(False)
        thaw = on(epoch_end=lambda event: event.model[0].train(mode).requires_grad_())
        options = {"checkpoint_dir": tmp_path / folder, "callbacks": [thaw], "resume": True}
        return fit(model, loader(8, 4), max_epochs=epochs, **options)[0]

    run("broken", 1)
    assert_same(run("broken", 2), run("whole", 2))


def test_saving_asks_only_for_the_samplers_keys(tmp_path):
    rows = dict(enumerate(samples(8), 1000))
    batches = DataLoader(rows, 2, sampler=list(rows))
    fit(net(), batches, batches, max_steps=3, checkpoint_dir=tmp_path)
    found, _ = fit(net(), batches, batches, checkpoint_dir=tmp_path, resume=True)
    assert_same(found, fit(net(), batches)[0])


def test_only_the_changed_loaders_scores_are_forgotten(tmp_path):
    def epochs(other, limit):
        stopping = EarlyStopping("val/same/loss", patience=2, min_delta=99)
        options = {"checkpoint_dir": tmp_path, "callbacks": [stopping], "resume": True}
        named = {"same": loader(4, 4), "other": loader(other, 4)}
        return len(fit(net(), loader(4, 4), named, max_epochs=limit, **options)[1])

    epochs(4, 2)
    with pytest.warns(UserWarning, match="validation data has changed"):
        assert epochs(8, 9) == 3


def test_what_a_batch_holds_beside_its_items_is_no_change(tmp_path):
    def batches():
        made = [collections.UserDict(x=each) for each in torch.ones(3, 2, 6)]
        made[0].encodings = random.SystemRandom().random()
        return made

    for steps in (1, 3):
        history = trainer(checkpoint_dir=tmp_path, max_steps=steps).fit(
            net(), batches(), step=lambda m, b: m(b["x"]).sum(), optimizer=sgd, resume=True
        )
    assert len(history) == 1
    assert torch.load(tmp_path / "last.pt")["loader"]["done"] == 6


def test_a_mistake_in_validation_costs_no_training(tmp_path):
    with pytest.raises(TorchbayError):
        trainer(checkpoint_dir=tmp_path).fit(
            net(), loader(8, 4), loader(4, 4), step=step, val_step=lambda *_: "", optimizer=sgd
        )
    found = fit(net(), loader(8, 4), loader(4, 4), checkpoint_dir=tmp_path, resume=True)
    whole = fit(net(), loader(8, 4), loader(4, 4))
    assert_same(found[0], whole[0])
    assert found[1] == whole[1]
