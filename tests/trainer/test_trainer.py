"""The Trainer on one device."""

import pytest
import torch
from torch import nn

from tests.support.backends import Recording
from tests.support.training import (
    adam,
    assert_same,
    decay,
    fit,
    forward,
    loader,
    net,
    plain_loop,
    samples,
    sgd,
    step,
)
from torchbay import ContractError, MisconfigurationException, Trainer


def test_fit_is_a_hand_written_loop():
    recipe = {"optimizer": adam, "scheduler": decay}
    found, history = fit(net(), loader(22, 4), max_epochs=2, gradient_clip_val=0.2, **recipe)
    assert_same(found, plain_loop(net(), loader(22, 4), epochs=2, clip=0.2, **recipe))
    assert [list(row) for row in history] == [["train/loss", "train/accuracy"]] * 2


@pytest.mark.parametrize("as_given", [lambda batches: batches, list, iter])
def test_accumulating_is_a_larger_batch(as_given):
    found, _ = fit(net(), as_given(loader(30, 4)), accumulate_grad_batches=3)
    assert_same(found, plain_loop(net(), loader(30, 12)), 1e-6)


@pytest.mark.parametrize(
    ("limits", "steps", "epochs"),
    [
        ({}, 3, 1),
        ({"max_steps": 7}, 7, 3),
        ({"max_steps": 6}, 6, 2),
        ({"max_steps": 7, "max_epochs": 2}, 6, 2),
        ({"max_steps": 1, "max_epochs": 2}, 1, 1),
    ],
)
def test_a_fit_ends_at_the_first_limit(limits, steps, epochs):
    found, history = fit(net(), loader(10, 4), **limits)
    assert_same(found, plain_loop(net(), (list(loader(10, 4)) * 3)[:steps]))
    assert len(history) == epochs


def test_figures_are_means_over_samples():
    wanted = {name: value.item() for name, value in step(net(), samples(7).tensors).items()}
    still = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0)}
    (row,) = fit(net(), loader(7, 3), loader(7, 5), **still)[1]
    assert row == pytest.approx(
        {f"{p}/{k}": v for p in ("train", "val") for k, v in wanted.items()}
    )
    assert Trainer(accelerator="cpu").evaluate(net(), loader(7, 3), step=step) == pytest.approx(
        wanted
    )


def test_a_long_epoch_keeps_its_small_terms():
    batches = [torch.tensor([1e6]), *[torch.tensor([0.01])] * 5000]
    found = Trainer(accelerator="cpu").evaluate(net(), batches, step=lambda _, x: {"m": x, "n": 2})
    assert found == pytest.approx({"m": (1e6 + 50) / 5001, "n": 2}, rel=2e-5)


def test_predict_is_in_data_set_order_in_eval_mode_and_leaves_the_modes():
    model = net(nn.Dropout(0.5))
    model[1].eval()
    found = Trainer(accelerator="cpu").predict(model, loader(9, 4, shuffle=True), step=forward)
    assert (model.training, model[0].training, model[1].training) == (True, True, False)
    torch.testing.assert_close(found, model.eval()(samples(9).tensors[0]))
    assert not found.requires_grad


def test_validation_does_not_change_training():
    def drawing_step(model, batch):
        torch.rand(1)
        return step(model, batch)

    def weights(validation):
        model = net(nn.Dropout(0.5), nn.BatchNorm1d(8))
        trainer = Trainer(accelerator="cpu", max_epochs=2)
        trainer.fit(model, loader(8, 4), validation, step=drawing_step, optimizer=sgd)
        return model.state_dict()

    assert_same(weights(loader(8, 4)), weights(None))


def test_hooks_run_in_their_order():
    backend = Recording()
    fit(net(), loader(4, 4), accelerator=backend)
    cuts = ["mark_step"] * 4  # Before and after the batch, and after its backward pass and step.
    wanted = ["setup_environment", "setup", *cuts, "synchronize", "teardown"]
    assert backend.names == wanted
    assert backend.calls[1] == ("setup", torch.device("cpu"), 0, 0, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 0},
        {"max_steps": 1.5},
        {"max_steps": True},
        {"accumulate_grad_batches": 0},
        {"gradient_clip_val": -1},
        {"gradient_clip_val": float("nan")},
        {"checkpoint_every": 5},
        {"checkpoint_dir": 3},
        {"progress": "no"},
    ],
)
def test_a_bad_option_is_shown(options):
    ((name, value),) = options.items()
    with pytest.raises(MisconfigurationException, match=f"{name}={value!r}"):
        Trainer(accelerator="cpu", **options)


@pytest.mark.parametrize(
    ("changes", "error", "said"),
    [
        ({"step": lambda m, b: None}, ContractError, "returned NoneType"),
        ({"step": lambda m, b: {"los": 1}}, ContractError, r"\['los'\] and no 'loss'"),
        ({"step": lambda m, b: m(b[0])}, ContractError, r"shape \(4, 3\)"),
        ({"step": lambda m, b: m(b[0]).sum().detach()}, ContractError, "no gradient"),
        ({"step": lambda m, b: step(m, b) | {"y": b[1]}}, ContractError, "'y' is of shape"),
        ({"step": None}, ContractError, "step=None"),
        ({"optimizer": "adam"}, ContractError, "must be a factory"),
        (
            {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau},
            ContractError,
            "monitor='val/loss', but this fit has no val_loader",
        ),
        ({"train_loader": []}, MisconfigurationException, "no batches"),
        ({"val_loader": samples(3)}, ContractError, "DataLoader"),
        ({"resume": True}, MisconfigurationException, "checkpoint_dir"),
    ],
)
def test_a_bad_fit_is_explained_and_leaves_the_model(changes, error, said):
    model = net()
    arguments = {"train_loader": loader(8, 4), "step": step, "optimizer": sgd} | changes
    with pytest.raises(error, match=said):
        Trainer(accelerator="cpu").fit(model, **arguments)
    assert_same(model.state_dict(), net().state_dict())


@pytest.mark.parametrize(("precision", "dtype"), [(32, torch.float32), ("bf16", torch.bfloat16)])
def test_the_step_runs_in_the_precision(precision, dtype):
    def typed(model, batch):
        assert model(batch[0]).dtype == dtype
        return step(model, batch)

    trainer = Trainer(accelerator="cpu", precision=precision)
    trainer.fit(net(), loader(4, 4), loader(4, 4), step=typed, optimizer=sgd)
