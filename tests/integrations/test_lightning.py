"""Real Lightning, on the simulated device."""

import importlib.util
import os
import pickle
from unittest import mock

import pytest
import torch

from tests.integrations.chips import DTYPES, assert_trained, refusal
from tests.support.backends import Host, registry_with
from tests.support.processes import call, python, torchrun
from tests.support.training import Tied, assert_same, fit, loader, net, plain_loop, seeded
from torchbay import MisconfigurationException
from torchbay.testing import conformance_tests


@pytest.fixture(scope="module", params=["trainer", "fabric"])
def by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    python("-m", "tests.integrations.lightning_job", folder, request.param, cwd=folder)
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("precision", DTYPES)
def test_one_process_trains_on_the_backends_own_device(by_rank, precision):
    assert_trained(by_rank[0][precision], "sim:1", precision)


def test_backends_are_found_by_name(by_rank):
    assert_trained(by_rank[0]["by name"], "sim:0", "32-true")
    assert_trained(by_rank[0]["cpu"], "cpu", "bf16-mixed")


def test_two_processes(by_rank):
    for rank, results in enumerate(by_rank):
        assert_trained(results["two"], f"sim:{rank}", "bf16-mixed")


def test_on_one_machine_it_listens_only_on_loopback(by_rank):
    assert by_rank[0]["port"] in [port for _, port in by_rank[0]["listening"]]
    assert {host for each in by_rank for host, _ in each["listening"]} == {"127.0.0.1"}


def test_hooks_are_called(by_rank, request):
    calls = by_rank[1]["two"]["calls"]
    assert calls[0] == ("setup_environment", "sim:1", "False")
    assert calls.count(("mark_step",)) == 8
    if request.node.callspec.params["by_rank"] == "trainer":
        assert (calls[1], calls[-1]) == (("setup", "sim:1", "1", "1", "2"), ("teardown",))


def test_what_a_backend_cannot_do_is_refused():
    from torchbay.integrations.lightning import fabric_kwargs, trainer_kwargs

    class Limited(Host):
        def supported_strategies(self):
            return ["single"]

        def supported_precisions(self):
            return ["32-true"]

    with pytest.raises(MisconfigurationException, match="no strategy for 2"):
        trainer_kwargs(Limited(), devices=2)
    with pytest.raises(MisconfigurationException, match="not supported"):
        fabric_kwargs(Limited(), precision="bf16-mixed")


def test_lightning_knows_that_its_gpu_is_in_use(monkeypatch, recwarn):
    import lightning

    from torchbay.integrations.lightning import trainer_kwargs

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name, is_unused in (("cuda", False), ("cpu", True)):
        lightning.Trainer(**trainer_kwargs(name), logger=False)
        assert any("not used" in str(each.message) for each in recwarn) == is_unused


def test_lightnings_own_accelerator_trains_here():
    from lightning.pytorch.accelerators import CPUAccelerator

    names = registry_with(theirs=CPUAccelerator)
    found, _ = fit(net(), loader(22, 4), accelerator="theirs", registry=names)
    assert_same(found, plain_loop(net(), loader(22, 4)))
    conformance_tests("theirs", registry=names)("hook_order")


def test_strategies_that_cannot_work_are_refused():
    from torchbay.integrations.lightning import fabric_kwargs, trainer_kwargs

    class NoStreams(Host):
        def get_parallel_devices(self, devices):
            return [torch.device("meta")] * len(devices)

    for kwargs in (trainer_kwargs, fabric_kwargs):
        assert "auto, single, ddp, fsdp" in refusal(kwargs, "cpu", strategy="xla_ddp")
        assert "cannot run on 2" in refusal(kwargs, "cpu", 2, strategy="single")
        assert "needs streams" in refusal(kwargs, NoStreams(), strategy="FSDP")
        assert "loss scaling" in refusal(kwargs, "cpu", 2, strategy="fsdp", precision=16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_mixed_precision_that_was_given_to_lightning_itself_is_refused(strategy):
    import lightning

    from torchbay.integrations.lightning import fabric_kwargs, trainer_kwargs

    for build, kwargs in ((lightning.Trainer, trainer_kwargs), (lightning.Fabric, fabric_kwargs)):
        said = refusal(build, **kwargs("cpu", 1, strategy=strategy), precision="bf16-mixed")
        assert "would compute in float32" in said


@pytest.mark.filterwarnings("ignore")
def test_fsdp_shards_the_weights_in_lightnings_true_precision():
    import lightning

    from tests.integrations.lightning_models import QUIET, Module
    from torchbay.integrations.lightning import trainer_kwargs

    arguments = trainer_kwargs("cpu", 1, strategy="fsdp")
    trainer, dtypes = lightning.Trainer(**arguments, **QUIET, precision="bf16-true"), []
    trainer.strategy.connect(Module())
    trainer.strategy._device_mesh = mock.Mock()  # A real one needs a process group.
    with mock.patch(
        "torchbay.integrations.lightning.trainer.shard_for_lightning",
        lambda module, *_: dtypes.extend(each.dtype for each in module.parameters()),
    ):
        trainer.strategy.setup(trainer)
    assert set(dtypes) == {torch.bfloat16}


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, "use 2"),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, "start 2"),
    ],
)
def test_a_job_that_lightning_does_not_see_is_refused(variables, remedy):
    import lightning

    from torchbay.integrations.lightning import fabric_kwargs

    with mock.patch.dict(os.environ, variables):
        assert remedy in refusal(lightning.Fabric, **fabric_kwargs("cpu"))


@pytest.fixture(scope="module")
def in_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    return torchrun("tests.integrations.lightning_sharded:job", folder, nodes=1, per_node=2)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["in_trainer", "in_fabric"])
def test_each_strategy_joins_the_torchrun_job_and_gives_one_processs_weights(in_torchrun, run):
    for found in in_torchrun:
        assert_trained(found[run, "auto", "32-true"], "cpu", "32-true")
        assert not found[run, "auto", "32-true"]["is_split"]
        for precision in ("32-true", "bf16-mixed"):
            assert_trained(found[run, "fsdp", precision], "cpu", precision)
            assert found[run, "fsdp", precision]["is_split"]


@pytest.mark.slow
def test_fsdp_clips_validates_saves_resumes_and_predicts(in_torchrun):
    model = seeded(Tied)
    wanted = plain_loop(model, loader(32, 8), epochs=2, clip=0.1)
    for rank, found in enumerate(in_torchrun):
        for name in ("unbroken", "resumed", "loaded"):
            assert_same(found[name], wanted, 1e-6)
        inputs = list(loader(32, 4))[rank][0]
        torch.testing.assert_close(found["predicted"], model(inputs))
        assert "automatic_optimization" in found["manual"]
        assert "cannot shard the existing state" in found["stepped"]


def evaluated(folder):
    import lightning

    from tests.integrations.lightning_models import QUIET, Module, share
    from torchbay.integrations.lightning import trainer_kwargs

    found = {}
    for name in ("cpu", "xla"):
        module, trainer = Module(), lightning.Trainer(**trainer_kwargs(name, 1), **QUIET)
        (metrics,) = trainer.validate(module, share(1), verbose=False)
        first = trainer.predict(module, share(1))[0].cpu()
        found[name] = (metrics["loss"], first), module.used_inference_mode
    return found


@pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: run `tox -e oldest`"
)
def test_inference_mode_is_left_out_only_on_xla(tmp_path):
    # Lightning asks torch_xla for the kind of TPU even where there is none.
    found = call(f"{__name__}:evaluated", tmp_path, TPU_ACCELERATOR_TYPE="v4-8")
    assert (found["cpu"][1], found["xla"][1]) == (True, False)
    torch.testing.assert_close(found["xla"][0], found["cpu"][0], rtol=0, atol=1e-5)
