"""What holds for the bridges together: their page, their stubs, and frameworks that do not fit."""

import importlib.util
import re

import pytest

from tests.accelerators.test_xla_stubs import STUBTEST
from tests.integrations.chips import needs
from tests.support.processes import ROOT, call, python

FRAMEWORKS = ("accelerate", "transformers", "deepspeed")
pytestmark = [mark for package in FRAMEWORKS for mark in needs(package)]


def test_the_examples_of_the_page_run(tmp_path):
    page = (ROOT / "docs/frameworks.md").read_text("utf-8")
    script = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    python("-c", script, cwd=tmp_path, OMP_NUM_THREADS="1")
    assert (tmp_path / "saved/latest").exists()


def in_one_process(folder):
    import inspect
    import sys
    from unittest import mock

    import accelerate.utils
    import torch
    import transformers
    from deepspeed.accelerator import get_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    from tests.integrations.chips import refusal
    from tests.support.backends import Host
    from torchbay.core.signatures import signature_of
    from torchbay.integrations.accelerate import state as accelerate_state
    from torchbay.integrations.deepspeed import adapter as deepspeed_adapter

    bridges = [importlib.import_module(f"torchbay.integrations.{name}") for name in FRAMEWORKS]
    public = {name: getattr(bridge, name) for bridge in bridges for name in bridge.__all__}
    found = {
        "public": [
            name + ("" if inspect.isclass(each) else str(signature_of(each)))
            for name, each in public.items()
        ]
    }

    with mock.patch.dict(sys.modules), mock.patch.dict(vars(accelerate.utils)):
        del accelerate.utils.get_distributed_backend
        found["accelerate"] = refusal(importlib.reload, accelerate_state)
    step = transformers.TrainerCallback.on_substep_end
    del transformers.TrainerCallback.on_substep_end
    found["transformers"] = refusal(public["training_kwargs"], "cpu")
    transformers.TrainerCallback.on_substep_end = step
    with mock.patch.object(deepspeed_adapter.Adapter, "__abstractmethods__", {"teleport"}):
        found["deepspeed"] = refusal(public["set_accelerator"], "cpu")

    # There is no GPU here, so these only show which path is chosen.
    def is_native(device, is_indexed_by_rank):
        session = mock.Mock(device=torch.device(device), is_indexed_by_rank=is_indexed_by_rank)
        return accelerate_state.is_native(session)

    cases = [("cuda:1", True), ("cuda:3", False), ("meta", True)]
    found["native"] = [is_native(*case) for case in cases]
    native = CUDA_Accelerator()
    with (
        mock.patch.object(deepspeed_adapter, "_DETECTED", native),
        mock.patch("torch.cuda.set_device") as set_device,
    ):
        deepspeed_adapter.install(Host(), torch.device("cuda:3"))
        kept = get_accelerator()
        kept.set_device(1)
    names = kept.device_name(), kept.device_name(1), native.device_name(1)
    return found | {"kept": (isinstance(kept, CUDA_Accelerator), *names, *set_device.call_args[0])}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return call(f"{__name__}:in_one_process", tmp_path_factory.mktemp("frameworks"))


def test_the_public_names_and_signatures_are_as_pinned(found):
    where, last = "accelerator='auto', devices='auto', *", "timeout=1800.0, registry=None"
    assert found["public"] == [
        f"accelerator_kwargs({where}, precision='32-true', {last})",
        "BackendCallback",
        f"training_kwargs({where}, precision='32-true', {last})",
        f"set_accelerator({where}, {last})",
    ]


def test_a_release_that_lacks_something_is_refused_by_name(found):
    assert re.search(r"get_distributed_backend.*'accelerate==1\.16\.\*'", found["accelerate"])
    assert re.search(r"TrainerCallback.on_substep_end.*'transformers==5", found["transformers"])
    assert "needs teleport" in found["deepspeed"]


def test_a_device_that_the_framework_knows_takes_its_own_path(found):
    assert found["native"] == [True, False, False]
    assert found["kept"] == (True, "cuda", "cuda:3", "cuda:1", 3)


def test_the_stubs_name_nothing_that_the_frameworks_lack():
    stubs = ROOT / "stubs"
    paths = [path for name in FRAMEWORKS for path in stubs.glob(f"{name}/**/*.pyi")]
    parts = (path.relative_to(stubs).with_suffix("").parts for path in paths)
    modules = [".".join(each).removesuffix(".__init__") for each in parts]
    assert len(modules) > len(FRAMEWORKS)
    assert "not present at runtime" not in python("-c", STUBTEST, stubs, *modules).stdout
