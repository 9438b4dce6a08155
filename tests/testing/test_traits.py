"""torchbay on the simulated device, with each trait of real young backends in turn."""

import os
import runpy
import tempfile
from functools import partial

import attrs
import pytest
import torch
from torch import nn

from tests.integrations.chips import differ, refusal
from tests.support.backends import Host
from tests.support.processes import ROOT
from tests.support.training import Tied, adam, assert_same, fit, loader, net, plain_loop, seeded
from tests.testing.forks import check_here, in_forks, with_status
from torchbay import Engine, VendorDevice, registry

pytestmark = pytest.mark.slow

USUAL = "device_module,hook_order,random_state,optimizer,checkpoint"
COMPARING = f"{USUAL},exp,view_writes,resize,normal,transformer"


@attrs.frozen
class Row:
    """What must come of one trait. Each function in `USES` reads the fields that are its own."""

    #: The checks to run, of which only `failed` may fail.
    checks: str = USUAL
    #: A bug to plant as well, which the kit must see through the trait.
    bug: str = ""
    #: The kind of each failure.
    failed: dict[str, str] = attrs.Factory(dict)
    said: str = ""
    is_quick: bool = False


WRONG_EXP = {
    "bug": "exp is off",
    "failed": {"exp": "wrong"},
    "said": "exp failed: aten.exp.default",
}
TABLE = {
    "no_storage": Row(COMPARING, is_quick=True, **WRONG_EXP),
    "subclass": Row(COMPARING, **WRONG_EXP),
    "mode": Row(COMPARING, is_quick=True, **WRONG_EXP),
    "bare_module": Row(f"{USUAL},adamw", failed={"device_module": "missing"}, said="is_available"),
    "no_fork_probe": Row(said="without _is_in_bad_fork, torch.manual_seed does not seed"),
    "bare_rng_state": Row(said="get_rng_state and set_rng_state take no device"),
    "no_rng_state": Row(said="without get_rng_state and set_rng_state"),
    "bound_seeder": Row(f"{USUAL},random_sequence,pickling"),
    "class_constants": Row(f"{USUAL},pickling"),
    "allocator_stats": Row("stats,accelerator.memory_allocated", said="passed    present"),
    "late_refusal": Row("copies,conjugates", said="it refuses complex64, complex128"),
    "partial_autocast": Row("bf16-mixed,16-mixed", failed={"bf16-mixed": "wrong"}),
    "composite_layer_norm": Row("layer_norm,optimizer"),
    "flat_statistics": Row("layer_norm,optimizer"),
    "no_lstm_cell": Row("lstm_cell,lstm", failed={"lstm_cell": "missing"}, said="It blocks lstm."),
    "no_process_group": Row("distributed", said="'host', which stages each collective"),
}


def kit(trait):
    row = TABLE[trait]
    report = check_here(row.bug, traits=trait, only=row.checks, quick=row.is_quick)
    failed = {name: each.kind for name, each in with_status(report, "failed").items()}
    assert failed == row.failed, str(report)
    assert row.said in str(report), str(report)


def trainer(trait):
    os.environ["SIM_TRAITS"] = trait
    import tests.support.sim  # noqa: F401 - the import gives torch the device

    on_device = partial(fit, accelerator="sim", devices=1, optimizer=adam, progress=False)
    model, plain = marked(), marked()
    wanted = plain_loop(plain, loader(16, 4), optimizer=decayed)
    assert_same(on_device(model, loader(16, 4), optimizer=decayed)[0], wanted, 1e-6)
    assert model.is_tied

    def noisy(**options):
        torch.rand(3, device="sim")  # A fit that did not seed the device would show this.
        train = loader(12, 4, shuffle=True)
        return on_device(net(nn.Dropout(0.5)), train, loader(4, 4), max_epochs=2, **options)[0]

    unbroken = noisy()
    for sharded in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            options = {"checkpoint_dir": folder, "sharded_checkpoints": sharded}
            noisy(max_steps=2 + sharded, **options)
            assert_same(noisy(resume=True, **options), unbroken)
    assert differ(noisy(seed=1), unbroken)

    if trait == "partial_autocast":
        assert "would not be used" in refusal(noisy, precision="bf16-mixed")
    else:
        assert differ(noisy(precision="bf16-mixed"), unbroken)

    (stats,) = Engine(accelerator=PlainClass(), devices=1).spawn(shared_between_models)
    assert stats.get("allocated_bytes") == (1024 if trait == "allocator_stats" else None)
    assert registry.get("sim") == registry.get("sim", None) == VendorDevice("sim")


def marked():
    model = seeded(Tied)
    model.head.weight.register_hook(lambda gradient: gradient.clamp(min=0))
    model.head.bias.decay = 5.0
    return model


def decayed(parameters):
    groups = [{"params": [p], "weight_decay": getattr(p, "decay", 0)} for p in parameters]
    return torch.optim.SGD(groups, lr=0.1)


class PlainClass(Host):
    def get_parallel_devices(self, devices):
        return [torch.device("sim", index) for index in devices]


def shared_between_models(worker):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    assert worker.prepare(first).weight is worker.prepare(second).weight
    return worker.device_stats()


def exchanged(worker, given):
    assert (worker.distributed_backend, given.device) == ("host", worker.device)
    torch.manual_seed(worker.rank)
    weights = worker.state_dict(worker.prepare(nn.Linear(2, 2)))
    own = (given + worker.rank).requires_grad_()
    gathered = [each["own"] for each in worker.all_gather({"own": own})]
    sum(gathered).sum().backward()
    received = own.detach().clone()
    (torch.distributed.recv if worker.rank else torch.distributed.send)(received, 1 - worker.rank)
    gathered = [each.cpu().tolist() for each in gathered]
    return {"weights": weights, "gathered": gathered, "gradient": own.grad, "received": received}


def two_devices(trait):
    """With no distributed backend of the device's own."""
    os.environ["SIM_TRAITS"] = f"{trait},no_process_group"
    import tests.support.sim  # noqa: F401

    found = Engine(accelerator=PlainClass(), devices=2).spawn(exchanged, torch.ones(1).to("sim"))
    assert_same(found[1].pop("weights"), found[0].pop("weights"))
    assert [each["gathered"] for each in found] == [[[1.0], [2.0]]] * 2
    assert [each["gradient"].item() for each in found] == [2.0, 2.0]
    assert found[1]["received"].item() == 1

    def trained(batch, **where):
        model = net(nn.BatchNorm1d(8))
        model.unused = nn.Parameter(torch.ones(1))
        model.unused.decay = 1.0  # Zeros for a gradient would shrink it.
        options = {"sync_batchnorm": True, "progress": False}
        return fit(model, loader(22, batch), loader(5, 2), optimizer=decayed, **options, **where)[0]

    assert_same(trained(4, accelerator=PlainClass(), devices=2), trained(8), 1e-5)


#: Each runs in a process that has not loaded the device yet, and raises if something is wrong.
USES = {"kit": kit, "trainer": trainer, "two devices": two_devices}
#: A launch is slow, so it is made only for the traits that change what the ranks send.
CASES = [(use, trait) for use in ("kit", "trainer") for trait in TABLE]
CASES += [("two devices", trait) for trait in ("no_storage", "subclass", "mode")]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    cases = {(use, trait): partial(USES[use], trait) for use, trait in CASES}
    return in_forks(cases, tmp_path_factory.mktemp("traits"))


@pytest.mark.parametrize(("use", "trait"), CASES)
def test_each_use_copes_with_each_trait(outcome, use, trait):
    outcome((use, trait))


def test_the_table_has_every_trait():
    assert TABLE.keys() == runpy.run_path(ROOT / "tests/support/sim/traits.py")["TRAITS"].keys()
