"""Real DeepSpeed, on the CPU and on the simulated device. `tox -e slow` installs it."""

import functools
import importlib.util
import os
import time

import pytest
import torch
from torch import nn

from tests.strategies.harness import alone, batches, launch, mlp, program, refusal, run_all, train
from tests.support.processes import call
from tests.support.training import Tied, assert_same, decay, fit, loader, net, seeded, sgd
from torchbay import Engine, MisconfigurationException
from torchbay.strategies import DeepSpeed

IS_INSTALLED = importlib.util.find_spec("deepspeed") is not None
BATCH = 4
STAGES = [DeepSpeed(stage=stage) for stage in (1, 2, 3)]
ALL = [*STAGES, DeepSpeed(offload=True), DeepSpeed(stage=3, offload=True)]
SAME_AS_ONE, OTHERS = {}, {}


def two_groups(parameters):
    frozen, first, *rest = parameters
    groups = [{"params": [frozen]}, {"params": [first], "lr": 0.03}, {"params": rest}]
    return torch.optim.AdamW(groups, 0.01)


def partly_frozen():
    model = seeded(Tied)
    next(model.parameters()).requires_grad_(False)
    return model


def recipe(batch, folder=None, build=partly_frozen, **options):
    """Ragged batches, accumulation, clipping, a scheduler, groups, and tied and frozen weights."""
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": 2}
    return fit(
        build(),
        loader(41, batch, shuffle=True),
        loader(7, batch),
        optimizer=two_groups,
        scheduler=decay,
        checkpoint_dir=folder,
        resume=bool(folder),
        **settings | options,
    )[0]


@program(SAME_AS_ONE, *STAGES)
def direct_steps_and_edited_weights(worker):
    model, optimizer = worker.prepare(mlp(nn.BatchNorm1d(4)), sgd, sync_batchnorm=True)
    for batch in batches(worker):
        worker.backward((model(batch) - 1).square().mean())
        optimizer.step()
        model.zero_grad(set_to_none=False)
        model.load_state_dict({"3.bias": torch.ones(4)}, strict=False)
    return worker.state_dict(model)


@program(SAME_AS_ONE, *STAGES)
def a_transformer_with_a_teacher(worker):
    teacher = worker.prepare(mlp().requires_grad_(False))
    model, optimizer = worker.prepare(nn.TransformerEncoderLayer(4, 2, 8, dropout=0), sgd)
    norms = []
    for batch in batches(worker):
        worker.backward((model(batch[None]) - teacher(batch)).square().mean())
        norms.append(worker.step(optimizer, max_norm=0.5))
        optimizer.zero_grad()
    return worker.state_dict(model) | {"norms": torch.stack(norms)}


@program(SAME_AS_ONE, STAGES[1], STAGES[2])
def adagrad(worker):
    return train(worker, *worker.prepare(mlp(), torch.optim.Adagrad))


class Signed(torch.optim.SGD):
    def __init__(self, params, lr, momentum, uses_sign=False):
        super().__init__(params, lr, momentum)
        self.uses_sign = uses_sign

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"] if self.uses_sign else ():
            parameter.grad.sign_()
        super().step(closure)


@program(SAME_AS_ONE, STAGES[1], STAGES[2])
def an_optimizer_with_settings_hooks_and_a_reset(worker):
    convolution = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 2, (2, 1)))
    model, optimizer = worker.prepare(
        convolution.to(memory_format=torch.channels_last), lambda p: Signed(p, 0.01, 0.9, True)
    )
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(True))
    train(worker, model, optimizer)
    optimizer.state.clear()
    return train(worker, model, optimizer) | {"is_heard": torch.tensor(len(steps) >= 6)}


def backward(worker, model, scale=1.0):
    worker.backward(model(torch.ones(1, 4)).sum() * scale)


#: What DeepSpeed would do differently from torch, and a word of each refusal.
MISUSES = {
    "only worker.backward": lambda w, m, o: m(torch.ones(1, 4)).sum().backward(),
    "cannot discard": lambda w, m, o: (backward(w, m), o.zero_grad(), backward(w, m)),
    "cannot add to them": lambda w, m, o: (backward(w, m), w.step(o), backward(w, m)),
    "max_norm=": lambda w, m, o: (backward(w, m), nn.utils.clip_grad_norm_(m.parameters(), 1)),
    "'2.weight'": lambda w, m, o: (backward(w, m[0]), w.step(o)),
    "not finite": lambda w, m, o: (backward(w, m, torch.nan), w.step(o)),
    "different parameters": lambda w, m, o: backward(w, m[2 * (w.rank % 2)]),
    "frozen, unfrozen or added": lambda w, m, o: (m[0].requires_grad_(False), backward(w, m)),
    "one optimizer": lambda w, m, o: w.prepare(mlp(), sgd),
    "the one optimizer": lambda w, m, o: sgd(m.parameters()).step(),
    "backward pass of its own": lambda w, m, o: o.step(),
}


def misused(misuse, worker):
    prepared = worker.prepare(mlp(), sgd)
    return refusal(lambda: misuse(worker, *prepared))


for said, misuse in MISUSES.items():
    OTHERS[said] = functools.partial(misused, misuse), DeepSpeed()
OTHERS["is empty outside"] = (
    functools.partial(misused, lambda w, m, o: [each.norm() for each in m.parameters()]),
    STAGES[2],
)
OTHERS["Adafactor does not"] = (
    lambda worker: refusal(lambda: worker.prepare(mlp(), torch.optim.Adafactor)),
    DeepSpeed(),
)
OTHERS["must be float32"] = (
    lambda worker: refusal(lambda: worker.prepare(mlp().bfloat16(), sgd)),
    DeepSpeed(),
)


def noisy():
    return net(nn.Dropout(0.5))


def stalls(worker):
    model, _ = worker.prepare(mlp(), sgd)
    if worker.rank:
        return time.sleep(6)
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(1, 4))
    return str(caught.value)


def on_the_cpu(folder):
    seen = run_all(SAME_AS_ONE | OTHERS)
    for at, strategy in enumerate(ALL):
        seen[f"fit-{at}"] = recipe(BATCH, strategy=strategy)
    for at, strategy in enumerate(STAGES):
        other = ["ddp", "fsdp", STAGES[0]][at]
        for name, order in {"to": (strategy, other), "from": (other, strategy)}.items():
            options = {"sharded_checkpoints": True} if at == 2 or (at, name) == (1, "to") else {}
            recipe(BATCH, folder / f"{name}-{at}", strategy=order[0], max_steps=1, **options)
            seen[f"{name}-{at}"] = recipe(
                BATCH, folder / f"{name}-{at}", strategy=order[1], **options
            )
        seen[f"unbroken-{at}"] = recipe(BATCH, build=noisy, strategy=strategy)
        recipe(BATCH, folder / f"noisy-{at}", noisy, strategy=strategy, max_steps=3)
        seen[f"resumed-{at}"] = recipe(BATCH, folder / f"noisy-{at}", noisy, strategy=strategy)
    seen["from one"] = recipe(BATCH, folder / "one", strategy="DeepSpeed")
    seen["bf16"] = recipe(BATCH, strategy=STAGES[2], precision="bf16-mixed")
    return seen | run_all({"timeout": (stalls, STAGES[2])}, timeout=3)


def on_the_simulated_device(folder):
    import tests.support.sim  # noqa: F401

    seen = {at: recipe(BATCH, accelerator="sim", strategy=each) for at, each in enumerate(ALL)}
    recipe(BATCH, folder / "half", accelerator="sim", strategy=STAGES[2], max_steps=1)
    return seen | {"resumed": recipe(BATCH, folder / "half", accelerator="sim", strategy=STAGES[1])}


def offloaded(folder):
    weights = recipe(BATCH, strategy=DeepSpeed(offload=True))
    return weights, torch.distributed.is_initialized() or "LOCAL_RANK" in os.environ


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    recipe(3 * BATCH, folder / "one", max_steps=1)
    return launch(f"{__name__}:on_the_cpu", folder, 3)


@pytest.mark.slow
@pytest.mark.skipif(not IS_INSTALLED, reason="needs DeepSpeed: run `tox -e slow`")
class TestWithDeepSpeed:
    @pytest.mark.parametrize("name", SAME_AS_ONE)
    def test_a_worker_loop_gives_the_weights_of_one_process(self, seen, name):
        for found in seen[name]:
            assert_same(found, alone(SAME_AS_ONE[name][0]), 1e-5)

    @pytest.mark.parametrize("at", range(len(ALL)))
    def test_the_trainer_does_too(self, seen, at):
        for found in seen[f"fit-{at}"]:
            assert_same(found, recipe(3 * BATCH), 1e-5)

    @pytest.mark.parametrize(
        "name", ["from one", *(f"{w}-{n}" for w in ("to", "from") for n in range(3))]
    )
    def test_checkpoints_move_both_ways(self, seen, name):
        assert_same(seen[name][0], recipe(3 * BATCH), 1e-5)

    @pytest.mark.parametrize("at", range(3))
    def test_resume_is_bit_for_bit(self, seen, at):
        assert_same(seen[f"resumed-{at}"][0], seen[f"unbroken-{at}"][0])

    def test_mixed_precision(self, seen):
        assert_same(seen["bf16"][0], recipe(3 * BATCH), 2e-2)
        assert not torch.equal(seen["bf16"][0]["head.weight"], seen["fit-2"][0]["head.weight"])

    @pytest.mark.parametrize("said", OTHERS)
    def test_each_difference_from_torch_is_refused(self, seen, said):
        assert all(said in each for each in seen[said])

    def test_our_timeout_holds(self, seen):
        assert "3000ms" in seen["timeout"][0]

    def test_the_simulated_device(self, tmp_path):
        for found in launch(f"{__name__}:on_the_simulated_device", tmp_path, 2).values():
            assert_same(found[0], recipe(2 * BATCH), 1e-5)

    def test_one_device_can_offload(self, tmp_path):
        found, is_left_over = call(f"{__name__}:offloaded", tmp_path)
        assert_same(found, recipe(BATCH), 1e-5)
        assert not is_left_over


def test_bad_settings_and_a_missing_extra_are_refused_before_launch():
    with pytest.raises(MisconfigurationException, match="stage=4"):
        DeepSpeed(stage=4)
    engine = Engine(accelerator="cpu", devices=2, strategy="deepspeed", precision="16-mixed")
    with pytest.raises(MisconfigurationException, match="bf16" if IS_INSTALLED else "extra"):
        engine.spawn(print)
