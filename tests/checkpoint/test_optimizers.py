import gc
import weakref

import pytest
import torch
from torch import nn

from tests.checkpoint.helpers import (
    assert_equal,
    assert_refused,
    both_formats,
    load,
    run,
    save,
    train,
)
from tests.support.training import adam, net, seeded


def twins():
    """Layers of one shape, so that only their names tell them apart."""
    return seeded(lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))


def trained(path, sharded, model, parameters, build=adam):
    optimizer = build(parameters)
    run(lambda worker: train(worker, model, optimizer))
    save(path, sharded, model=model, optimizer=optimizer)
    return optimizer


@both_formats
def test_the_state_of_other_parameters_is_refused(tmp_path, sharded):
    saved, model = twins(), twins()
    trained(tmp_path / "a", sharded, saved, saved[0].parameters())
    optimizer = adam(model[1].parameters())
    assert_refused(tmp_path / "a", "trains 0.weight of 'model'", model, optimizer=optimizer)
    assert not optimizer.state


@both_formats
def test_parameters_in_another_order_get_their_own_state(tmp_path, sharded):
    saved, model = twins(), twins()
    wanted = trained(tmp_path / "a", sharded, saved, saved.named_parameters())
    found = adam(reversed(list(model.named_parameters())))
    load(tmp_path / "a", model=model, optimizer=found)
    for old, new in zip(saved.parameters(), model.parameters(), strict=True):
        assert_equal(found.state[new], wanted.state[old])
    assert found.param_groups[0]["param_names"] == ["1.bias", "1.weight", "0.bias", "0.weight"]


def test_without_names_the_shapes_are_compared(tmp_path):
    saved, model = net(), net()
    trained(path := tmp_path / "a", False, saved, saved[0].parameters())
    contents = torch.load(path, weights_only=True)
    del contents["torchbay"]["optimizers"]
    torch.save(contents, path)
    assert_refused(path, "exp_avg has the shape", model, optimizer=adam(model[1].parameters()))
    load(path, model=model, optimizer=adam(model[0].parameters()))


@both_formats
@pytest.mark.parametrize("build", [adam, torch.optim.Adafactor, torch.optim.ASGD])
def test_going_back_to_a_checkpoint_repeats_the_run(tmp_path, sharded, build):
    def job(worker):
        model, optimizer = worker.prepare(net(), build)
        parts, results = {"model": model, "optimizer": optimizer}, []
        train(worker, model, optimizer)
        worker.save(tmp_path / "a", parts, sharded=sharded)
        for _ in range(2):
            train(worker, model, optimizer)
            results.append([each.detach().clone() for each in model.parameters()])
            worker.load(tmp_path / "a", parts)
        return results

    assert_equal(*run(job))


def test_state_that_shares_memory_is_not_overwritten_in_place(tmp_path):
    saved, model = twins(), twins()
    wanted = trained(tmp_path / "a", False, saved, saved.parameters())
    found = adam(model.parameters())
    for parameter in model.parameters():
        found.state[parameter] = dict.fromkeys(["exp_avg", "exp_avg_sq"], parameter.data)
    load(tmp_path / "a", model=model, optimizer=found)
    assert_equal(model.state_dict(), saved.state_dict())
    assert_equal(found.state_dict()["state"], wanted.state_dict()["state"])


def test_the_old_state_is_let_go_before_the_new_one_is_complete(tmp_path):
    model, alive = twins(), []
    optimizer = trained(tmp_path / "a", False, model, model.parameters())
    old = [weakref.ref(each["exp_avg"]) for each in optimizer.state.values()]
    optimizer.register_load_state_dict_pre_hook(
        lambda *_: alive.extend(each() is not None for each in old)
    )
    gc.collect()
    gc.disable()
    try:
        load(tmp_path / "a", model=model, optimizer=optimizer)
    finally:
        gc.enable()
    assert alive == [False] * 4


def head_only(worker):
    model = twins()
    model[0].requires_grad_(False)
    model, optimizer = worker.prepare(model, lambda _: adam(model[1].parameters()))
    return {"model": model, "optimizer": optimizer}


@both_formats
def test_groups_that_were_added_come_back_at_every_resume(tmp_path, sharded):
    def job(worker):
        parts = head_only(worker)
        train(worker, **parts)
        thawed = parts["model"][0].requires_grad_().parameters()
        parts["optimizer"].add_param_group({"params": thawed, "lr": 0.3})
        resumed = parts
        for _ in range(2):
            worker.save(tmp_path / "a", resumed, sharded=sharded)
            worker.load(tmp_path / "a", resumed := head_only(worker))
            train(worker, **parts)
            train(worker, **resumed)
        return parts["model"].state_dict(), resumed["model"].state_dict()

    assert_equal(*run(job))


def test_a_group_that_the_factory_no_longer_makes_is_not_added(tmp_path):
    def job(worker):
        model = twins()
        groups = [{"params": model[at].parameters()} for at in (1, 0)]
        model, optimizer = worker.prepare(model, lambda _: adam(groups))
        worker.save(tmp_path / "a", {"model": model, "optimizer": optimizer})
        return head_only(worker)

    assert_refused(tmp_path / "a", r"groups have \[2\]", **run(job))


@both_formats
@pytest.mark.parametrize(
    ("first", "saved", "script", "wanted"),
    [
        (False, True, False, True),
        (True, False, True, False),
        (True, True, False, False),
        (False, False, True, True),
    ],
)
def test_freezing_follows_the_saved_run_unless_the_script_has_changed(
    tmp_path, sharded, first, saved, script, wanted
):
    def job(worker):
        models = [twins(), twins()]
        for model, is_trained in zip(models, (first, script), strict=True):
            model[0].requires_grad_(is_trained)
        old, new = (dict(zip("mo", worker.prepare(each, adam), strict=True)) for each in models)
        models[0][0].requires_grad_(saved)
        worker.save(tmp_path / "a", old, sharded=sharded)
        worker.load(tmp_path / "a", new)
        return models[1][0].weight.requires_grad

    assert run(job) is wanted


@both_formats
def test_a_state_keeps_its_dtype_unless_the_models_has_changed(tmp_path, sharded):
    def built(dtype):
        model = nn.Linear(2, 1, dtype=dtype)
        return {"model": model, "optimizer": adam(model.parameters())}

    old, new = built(torch.bfloat16), built(torch.bfloat16)
    extras = {
        "master": torch.full((1, 2), 1 + 2**-20),
        "codes": torch.tensor([201], dtype=torch.uint8),
    }
    old["optimizer"].state[old["model"].weight] = {"step": torch.tensor(1.0), **extras}
    load(save(tmp_path / "a", sharded, **old), **new)
    assert_equal(new["optimizer"].state_dict()["state"], old["optimizer"].state_dict()["state"])
    load(tmp_path / "a", **(wider := built(torch.float64)))
    assert wider["optimizer"].state_dict()["state"][0]["master"].dtype == torch.float64


def test_a_layer_that_never_trained_may_be_frozen_after_the_load(tmp_path):
    saved, model = twins(), twins()
    saved[0].requires_grad_(False)
    trained(tmp_path / "a", False, saved, saved.parameters())
    load(tmp_path / "a", model=model, optimizer=adam(model.parameters()))


def test_activation_checkpointing_may_be_turned_on_for_a_resume(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    saved, model = twins(), twins()
    wanted = trained(tmp_path / "a", False, saved, saved.parameters())
    model[0] = checkpoint_wrapper(model[0])
    load(tmp_path / "a", model=model, optimizer=(found := adam(model.parameters())))
    assert_equal(found.state_dict()["state"], wanted.state_dict()["state"])
