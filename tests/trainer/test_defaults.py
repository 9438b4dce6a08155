"""Ordinary programs get a plain loop's result, or an error before any harm is done."""

import multiprocessing

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.training import assert_same, fit, loader, net, plain_loop, samples, seeded, sgd
from tests.trainer.test_recipes import on, trainer
from torchbay import MisconfigurationException, Trainer


def test_a_factory_may_go_over_its_parameters_twice():
    def in_groups(parameters):
        return sgd([{"params": [p for p in parameters if p.ndim == n]} for n in (1, 2)])

    assert_same(fit(net(), loader(8, 4), optimizer=in_groups)[0], plain_loop(net(), loader(8, 4)))


class Switching(nn.Identity):
    is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        assert self.is_merged != self.training
        return x


@pytest.mark.parametrize("is_training", [True, False])
def test_modes_change_only_through_train(is_training):
    model = net(Switching(), Switching().eval()).train(is_training)
    fit(model, loader(8, 4), loader(4, 4), max_epochs=2)
    assert [each.is_merged for each in model[0][1:3]] == [not is_training] * 2


def distilled(*layers, detach):
    model = nn.ModuleDict(
        {"head": nn.Linear(4, 4), "other": nn.Sequential(nn.Linear(4, 4), *layers).eval()}
    )

    def step(model, x):
        features = model["other"](x)
        return model["head"](features.detach() if detach else features).square().mean()

    batches = seeded(lambda: list(torch.randn(2, 8, 4)))
    return model, lambda: Trainer(accelerator="cpu").fit(model, batches, step=step, optimizer=sgd)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout()])
def test_a_teacher_that_is_not_frozen_is_refused_with_nothing_changed(layer):
    model, run = distilled(layer, detach=True)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(MisconfigurationException, match=r"'other' was in eval.*requires_grad_"):
        run()
    assert_same(model.state_dict(), before)


def test_a_backbone_trains_and_a_teacher_without_modes_is_let_be():
    model, run = distilled(nn.BatchNorm1d(4), detach=False)
    run()
    assert model["other"][1].num_batches_tracked == 2
    assert len(distilled(detach=True)[1]()) == 1


def tokens(*rows):
    return [{"x": torch.zeros(len(row), 3), "labels": torch.tensor(row)} for row in rows]


def trained_on(batches, steps, **options):
    def step(model, batch):
        steps.append(1)
        return nn.functional.cross_entropy(
            model(batch["x"]).flatten(0, -2), batch["labels"].flatten()
        )

    trainer = Trainer(accelerator="cpu", checkpoint_dir=options.pop("folder", None))
    return trainer.fit(nn.Linear(3, 2), batches, step=step, optimizer=sgd, **options)


@pytest.mark.parametrize("batches", [DataLoader(tokens([0, 1], [0, -100]), 2), tokens([0, -100])])
def test_skipped_labels_need_a_batch_weight(batches):
    with pytest.raises(MisconfigurationException, match="batch_weight=lambda batch"):
        trained_on(batches, steps := [])
    assert not steps
    assert trained_on(batches, steps, batch_weight=lambda batch: (batch["labels"] >= 0).sum())


def test_samples_that_all_skip_as_many_labels_need_none():
    assert trained_on(DataLoader(tokens([0, -100], [-100, 1], [1, -100]), 2), [])


def test_a_late_refusal_saves_first_and_the_mended_script_goes_on(tmp_path):
    batches, steps = DataLoader(tokens([0, 1], [1, 1], [0, -100], [1, 0])), []
    with pytest.raises(MisconfigurationException, match="batch_weight"):
        trained_on(batches, steps, folder=tmp_path)
    assert torch.load(tmp_path / "last.pt")["trainer"]["step"] == len(steps) == 2
    trained_on(batches, steps, folder=tmp_path, resume=True, batch_weight=len)
    assert len(steps) == 4


def test_a_refusal_in_validation_keeps_the_epoch(tmp_path):
    train, steps = tokens([0, 1], [1, 0]), []
    with pytest.raises(MisconfigurationException, match="batch_weight"):
        trained_on(train, steps, folder=tmp_path, val_loader=tokens([0, -100]))
    (row,) = trained_on(train, steps, folder=tmp_path, val_loader=train[:1], resume=True)
    assert (len(steps), set(row)) == (3, {"train/loss", "val/loss"})


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": lambda each: sgd([p for name, p in each.named() if name.startswith("1.")])},
        {"callbacks": [on(fit_start=lambda event: event.model[0].requires_grad_(False))]},
    ],
)
def test_a_part_that_is_not_trained_stays_in_eval_mode(options):
    model = net(nn.BatchNorm1d(8))
    model[0].eval()
    assert fit(model, loader(8, 4), **options)[0]["0.1.num_batches_tracked"] == 0


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_function_cannot_hide_a_shuffle_from_predict():
    with pytest.raises(MisconfigurationException, match="shuffling off"):
        trainer().predict(
            net(), lambda _: StatefulDataLoader(range(8), 4, shuffle=True), step=lambda _, b: b
        )


def test_skipped_labels_matter_only_to_a_mean():
    def evaluate(**means):
        return trainer().evaluate(
            net(),
            [torch.tensor([[1, -100], [1, 1]])],
            step=lambda _, batch: {"labels": batch, **means},
            compute_metrics=lambda rows: {"rows": len(rows["labels"])},
        )

    assert evaluate() == {"rows": 2}
    with pytest.raises(MisconfigurationException, match="batch_weight"):
        evaluate(loss=1.0)


def test_batches_that_are_all_squeezed_still_give_rows():
    found = trainer().evaluate(
        net(),
        DataLoader(torch.arange(4.0)),
        step=lambda _, batch: {"guess": batch.squeeze()},
        compute_metrics=lambda rows: {"most": rows["guess"].max()},
    )
    assert found["most"] == 3


@pytest.mark.parametrize("batch_size", [4, None])
def test_persistent_loader_workers_end_with_the_fit(batch_size):
    rows = samples(8) if batch_size else list(loader(8, 4))
    before = multiprocessing.active_children()
    fit(net(), DataLoader(rows, batch_size, num_workers=1, persistent_workers=True), max_epochs=2)
    assert multiprocessing.active_children() == before
