"""A device that torchbay has no backend for. It shows that models and batches really move."""

import pytest
import torch
from torch import nn

from tests.support.processes import call
from tests.support.training import (
    Tied,
    adam,
    assert_same,
    fit,
    forward,
    loader,
    net,
    seeded,
    sgd,
    step,
)
from torchbay import Engine, Trainer, resolve
from torchbay.testing import check_accelerator

CASES = {
    "plain": (
        net,
        {"optimizer": adam, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
        1e-6,
    ),
    "tied": (lambda: seeded(Tied), {}, 1e-6),
    "bf16": (net, {"precision": "bf16-mixed"}, 1e-6),
    "float16": (net, {"precision": "16-mixed"}, 1e-6),
    "two devices": (lambda: net(nn.BatchNorm1d(8)), {"sync_batchnorm": True}, 1e-5),
}


def case(name, batch=8, **where):
    build, options, _ = CASES[name]
    return fit(
        build(), loader(26, batch, shuffle=True), loader(5, 2), max_epochs=2, **options, **where
    )


def noisy(folder, **options):
    recipe = {"accelerator": "sim", "devices": 1, "optimizer": adam, "max_epochs": 2}
    model, train = net(nn.Dropout(0.5)), loader(26, 8, shuffle=True)
    return fit(model, train, checkpoint_dir=folder, resume=bool(folder), **recipe, **options)[0]


def worker_loop(worker, count):
    model, optimizer = worker.prepare(net(), sgd)
    for batch in worker.prepare_loader(loader(count, 2)):
        optimizer.zero_grad()
        worker.backward(step(model, batch)["loss"])
        worker.step(optimizer, max_norm=1)


def places(worker):
    own = torch.ones(1, device=worker.device)
    moved = [*worker.all_gather(own), worker.broadcast(own), worker.all_reduce(own)]
    return {str(each.device) for each in moved}, worker.distributed_backend, own


def closing_over_device_tensors():
    weight, scale = nn.Parameter(torch.ones(2).to("sim:0")), torch.full((2,), 3.0).to("sim:0")
    weight.register_hook(lambda gradient: gradient * scale)

    def job(worker):
        weight.sum().backward()
        return places(worker), (str(weight.device), str(scale.device), weight.grad.tolist())

    return job


def observe(folder):
    from tests.support import sim

    def reads(function, *args, **kwargs):
        before = sim.reads()
        function(*args, **kwargs)
        return sim.reads() - before

    seen = {name: case(name, accelerator="sim:1") for name in CASES if name != "two devices"}
    seen["two devices"] = case("two devices", 4, accelerator="sim", devices=2)
    seen["auto"] = resolve().name
    seen["report"] = check_accelerator("sim", only="contract")
    found = Engine(accelerator="sim").spawn(closing_over_device_tensors())
    seen["places"], seen["closure"] = zip(*found, strict=True)

    model, trainer = seeded(Tied), Trainer(accelerator="sim", devices=1)
    before = list(map(id, model.parameters()))
    trainer.fit(model, loader(8, 4), step=step, optimizer=sgd)
    seen["lent model"] = model.is_tied, list(map(id, model.parameters())) == before
    seen["prediction"] = trainer.predict(net(), loader(5, 2), step=forward)

    noisy(folder, max_steps=3)
    seen["saved"] = (folder / "last.pt").read_bytes()
    seen["resumed"], seen["unbroken"] = noisy(folder), noisy(None)

    engine, options = (
        Engine(accelerator="sim", devices=1),
        {"accelerator": "sim:0", "gradient_clip_val": 1},
    )
    seen["worker reads"] = [reads(engine.spawn, worker_loop, count) for count in (10, 100)]
    seen["trainer reads"] = [
        reads(fit, net(), loader(n, 2), loader(n, 2), **options) for n in (10, 100)
    ]
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return call(f"{__name__}:observe", tmp_path_factory.mktemp("sim"))


@pytest.mark.parametrize("name", CASES)
def test_a_fit_matches_the_cpu(seen, name):
    (found, history), (wanted, wanted_history) = seen[name], case(name)
    assert_same(found, wanted, CASES[name][2])
    assert history == [pytest.approx(row, abs=1e-5) for row in wanted_history]


def test_it_works_by_its_name_and_conforms(seen):
    assert seen["auto"] == "sim"
    assert {each.status for each in seen["report"].results} == {"passed"}, str(seen["report"])


def test_collectives_land_on_each_ranks_device_and_results_on_the_host(seen):
    assert [each[:2] for each in seen["places"]] == [({"sim:0"}, "simgloo"), ({"sim:1"}, "simgloo")]
    assert all(each[2].is_cpu for each in seen["places"])


def test_a_device_tensor_in_a_closure_lands_on_each_workers_device(seen):
    assert seen["closure"] == (("sim:0", "sim:0", [3, 3]), ("sim:1", "sim:1", [3, 3]))


def test_the_caller_gets_its_model_back_and_predictions_on_the_host(seen):
    assert seen["lent model"] == (True, True)
    torch.testing.assert_close(seen["prediction"], net()(loader(5, 2).dataset.tensors[0]))


def test_resume_restores_the_devices_random_state_from_a_file_of_host_tensors(seen, tmp_path):
    assert_same(seen["resumed"], seen["unbroken"])
    (tmp_path / "last.pt").write_bytes(seen["saved"])
    assert torch.load(tmp_path / "last.pt")["optimizer"]["state"][0]["exp_avg"].is_cpu


def test_more_steps_read_no_more_from_the_device(seen):
    assert seen["worker reads"] == [0, 0]
    assert seen["trainer reads"][0] == seen["trainer reads"][1] > 0
