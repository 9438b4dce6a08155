"""Real torch_xla, on its CPU runtime. Each fixture has a process, since a runtime starts once."""

import importlib.util
import json
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.processes import call, python
from tests.support.training import (
    Tied,
    adam,
    assert_same,
    decay,
    fit,
    forward,
    loader,
    net,
    plain_loop,
    samples,
    seeded,
    step,
)
from torchbay import Engine, MisconfigurationException, Trainer, WorkerError, resolve

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: run `tox -e oldest`"
)

CASES = {
    "adam": (net, {"optimizer": adam, "scheduler": decay}, 1e-5),
    "tied": (lambda: seeded(Tied), {}, 1e-5),
    "accumulated": (net, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, 1e-5),
    "batch norm": (lambda: net(nn.BatchNorm1d(8, momentum=1)), {"sync_batchnorm": True}, 1e-5),
    "bf16": (net, {"precision": "bf16-mixed"}, 5e-3),
}


def case(name, batch=8, **where):
    build, options, _ = CASES[name]
    return fit(build(), loader(27, batch, shuffle=True), max_epochs=2, **options, **where)[0]


def on_cpu(name):
    weights = case(name)
    if name == "batch norm":  # XLA's running variance is the biased one. The last batch has 3.
        weights["0.1.running_var"] *= 2 / 3
    return weights


class Compiles:
    def __init__(self):
        self.counts = []

    def on_step_end(self, event):
        from torch_xla.debug import metrics

        self.counts.append(metrics.counter_value("UncachedCompile"))


def first_batch(worker):
    import torch_xla

    x, _ = next(iter(worker.prepare_loader(loader(64, 4))))
    with worker.autocast():
        dtype = worker.prepare(net())(x).dtype
    return len(x), torch_xla._XLAC._get_xla_sharding_spec(x), dtype


def noisy(folder, **options):
    model, train = net(nn.Dropout(0.5)), loader(16, 4, shuffle=True)
    recipe = {"accelerator": "xla", "max_epochs": 2, "resume": bool(folder)}
    return fit(model, train, checkpoint_dir=folder, **recipe, **options)[0]


def observe(folder):
    trainer = Trainer(accelerator="xla")
    count = trainer.num_devices
    seen = {"count": count, "auto": resolve().name, "imported": "torch_xla" in sys.modules}
    seen |= {name: case(name, 8 // count, accelerator="xla") for name in CASES}
    compiles = Compiles()
    fit(
        net(),
        loader(96, 4),
        accelerator="xla",
        optimizer=adam,
        scheduler=decay,
        callbacks=[compiles],
    )
    seen["compiles"] = compiles.counts
    seen["batch"] = Engine(accelerator="xla", precision="bf16").spawn(first_batch)[0]
    seen["evaluate"] = trainer.evaluate(net(), loader(7, 2), step=step)
    seen["predict"] = trainer.predict(net(), list(loader(7, 2)), step=forward)
    seen["unbroken"] = noisy(None)
    noisy(folder, max_steps=3)
    seen["resumed"], seen["file"] = noisy(folder), folder / "last.pt"
    return seen


@pytest.fixture(scope="module", params=[1, 2], ids=["one device", "spmd on two"])
def seen(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")
    found = call(f"{__name__}:observe", folder, CPU_NUM_DEVICES=str(request.param))
    assert found["count"] == request.param
    return found


@pytest.mark.parametrize("name", CASES)
def test_weights_match_the_cpu(seen, name):
    assert_same(seen[name], on_cpu(name), CASES[name][2])


def test_planning_imports_nothing_and_auto_never_picks_the_cpu_runtime(seen):
    assert (seen["auto"], seen["imported"]) == ("cpu", False)


def test_nothing_is_compiled_after_warm_up(seen):
    assert len(seen["compiles"]) >= 12
    assert set(seen["compiles"][3:]) == {seen["compiles"][3]} != {None}


def test_a_batch_size_is_per_device(seen):
    rows, sharding, dtype = seen["batch"]
    assert (rows, dtype) == (4 * seen["count"], torch.bfloat16)
    assert ("devices=[2,1]" in sharding) == (seen["count"] == 2)


def test_evaluate_and_predict(seen):
    everything = samples(7).tensors
    assert seen["evaluate"] == pytest.approx(
        {k: v.item() for k, v in step(net(), everything).items()}
    )
    torch.testing.assert_close(seen["predict"], net()(everything[0]))


def test_a_checkpoint_resumes_and_opens_on_the_cpu(seen):
    assert_same(seen["resumed"], seen["unbroken"], 1e-6)
    assert_same(torch.load(seen["file"], weights_only=True)["model"], seen["resumed"])


def spmd_after_one_device(folder):
    case("tied", accelerator="xla", devices=1)
    with (
        mock.patch("torchbay.integrations.xla.processes.runtime", return_value="TPU"),
        pytest.raises(MisconfigurationException, match=r"use_spmd\(\)"),
    ):
        case("tied", 4, accelerator="xla")
    return case("tied", 4, accelerator="xla")


def test_spmd_after_another_run_needs_a_new_process_which_chips_do_not_allow(tmp_path):
    found = call(f"{__name__}:spmd_after_one_device", tmp_path, CPU_NUM_DEVICES="2")
    assert_same(found, on_cpu("tied"), 1e-5)


def after_the_cpu(folder):
    case("adam")
    with pytest.raises(MisconfigurationException) as caught:
        case("adam", accelerator="xla")
    return str(caught.value)


def test_xla_after_a_backward_pass_elsewhere_says_what_to_do(tmp_path):
    assert "Import torch_xla first" in call(f"{__name__}:after_the_cpu", tmp_path)


def in_lightning(folder):
    from tests.integrations.lightning_models import in_fabric, in_trainer

    trained = [run("xla", 1, 1, "32-true") for run in (in_trainer, in_fabric)]
    return [({k: v.cpu() for k, v in net.state_dict().items()}, seen) for net, seen in trained]


def test_inside_lightning(tmp_path):
    # Lightning asks torch_xla for the kind of TPU even where there is none.
    for weights, seen in call(f"{__name__}:in_lightning", tmp_path, TPU_ACCELERATOR_TYPE="v4-8"):
        assert seen == {("xla:0", torch.float32)}
        assert_same(weights, plain_loop(seeded(Tied), loader(32, 8)), 1e-5)


def test_the_demo():
    result = json.loads(python("-m", "torchbay", "demo", "--accelerator", "xla", "--json").stdout)
    assert result["accuracy"] >= 0.95
    assert result["device"] == "xla:0"


def collectives(worker):
    worker.barrier()
    total = worker.all_reduce(torch.ones(2, device=worker.device), "sum")
    return worker.distributed_backend, total.tolist(), worker.all_gather("a"), worker.broadcast("b")


class Unreadable:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise OSError("the disk is gone")


def test_a_process_per_device_on_the_one_device_that_this_runtime_allows(monkeypatch):
    where = {"accelerator": "xla", "strategy": "xla_ddp"}
    assert Engine(**where).spawn(collectives) == [("xla", [1, 1], ["a"], "b")]
    assert_same(case("batch norm", **where), on_cpu("batch norm"), 1e-5)
    with pytest.raises(WorkerError, match="rank 0 raised OSError: the disk is gone"):
        fit(net(), torch.utils.data.DataLoader(Unreadable()), **where)
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    with pytest.raises(MisconfigurationException, match="xla_spmd"):
        Engine(**where).spawn(print)


class Preempt:
    def on_step_end(self, event):
        if event.step == 3:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)


def test_a_process_per_device_saves_on_sigterm_and_resumes_exactly(tmp_path):
    class Local(torch.utils.data.TensorDataset):
        """A loader worker that starts by spawn could not import this."""

    def run(**options):
        batches = torch.utils.data.DataLoader(Local(*samples(24).tensors), 4, True, num_workers=1)
        where = {"accelerator": "xla", "strategy": "xla_ddp"}
        return fit(net(nn.Dropout(0.5)), batches, **where, **options)[0]

    with pytest.raises(SystemExit, match="143"):
        run(checkpoint_dir=tmp_path, callbacks=[Preempt()])
    assert torch.load(tmp_path / "last.pt")["trainer"]["step"] == 3
    assert_same(run(checkpoint_dir=tmp_path, resume=True), run(), 1e-6)
