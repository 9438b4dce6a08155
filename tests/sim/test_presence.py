"""When the simulated device is loaded, when torch offers it, and when it is refused."""

import contextlib
import importlib
import io
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from tests.docs.test_pages import blocks
from tests.sim import needs_the_device
from tests.support.processes import ROOT
from tests.testing.forks import in_forks
from torchbay import Engine, MisconfigurationException, resolve
from torchbay.cli import main

GUIDE = ROOT / "docs/simulated-device.md"
BEFORE_AND_AFTER = """
import sys, torch, torchbay

def seen():
    device = torch.accelerator.current_accelerator()
    names = device, torch.get_device_module().__name__, torchbay.resolve().name
    return *names, torch.accelerator.is_available(), torch.accelerator.device_count()

BEFORE, KEPT = seen(), []

def test_it_is_not_loaded_yet():
    assert "torchbay.sim" not in sys.modules

def test_it_is_torchs_accelerator_but_auto_passes_it_over(sim_device):
    assert (str(sim_device), seen()[2:]) == ("sim:0", (BEFORE[2], True, 2))
    assert torch.get_device_module() is torch.sim
    torch.sim.set_device(1)
    KEPT.append(torch.ones(2, requires_grad=True, device="sim"))

def test_it_has_gone_but_its_tensors_work():
    assert (seen(), torch.sim.current_device()) == (BEFORE, 0)
    (KEPT[0] * 2).sum().backward()
    torch.optim.Adam(KEPT).step()
    list(torch.utils.data.DataLoader([1], pin_memory=False))

def test_it_comes_back(sim_device):
    assert torch.sim.is_available()
"""
USES_IT = "def test_it(sim_device): pass"


def run_pytest(folder, *sources):
    """The output of a run on each source."""
    outputs = []
    for number, source in enumerate(sources):
        (path := folder / f"test_{id(sources[0])}_{number}.py").write_text(source)
        # By its module, because a checkout that is not installed has no entry point.
        plugin = ["-p", "no:torchbay", "-p", "torchbay.pytest_plugin", "-p", "no:cacheprovider"]
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            pytest.main([str(path), "-rs", *plugin])
        outputs.append(shown.getvalue())
    return outputs


def check_the_fixture_leaves_no_trace(folder):
    (shown,) = run_pytest(folder, BEFORE_AND_AFTER)
    assert "4 passed" in shown, shown


def check_it_gives_way_to_the_accelerator_that_torch_was_built_for(folder):
    """An imitation of a CUDA build with no GPU. A real one needs no patch to pass the others."""
    for name in ("_accelerator_getAccelerator", "_get_accelerator"):
        own = getattr(torch._C, name)
        setattr(torch._C, name, partial(built_for_cuda, own))
    torch.get_device_module.cache_clear()
    check_the_fixture_leaves_no_trace(folder)
    assert torch.accelerator.current_accelerator().type == "cuda"


def built_for_cuda(own, *args):
    return own() if hasattr(torch, "sim") else torch.device("cuda")


def check_the_guide_catches_a_forgotten_move(folder):
    source, (fix,), (said,) = (
        blocks(GUIDE, "python")[0],
        blocks(GUIDE, "diff"),
        blocks(GUIDE, "text"),
    )
    old, new = ("".join(re.findall(rf"^[{sign} ](.*\n)", fix, re.M)) for sign in "-+")
    on_the_cpu = f"{source}\nimport pytest\nsim_device = pytest.fixture(lambda: 'cpu')"
    hidden, caught, fixed = run_pytest(folder, on_the_cpu, source, source.replace(old, new))
    assert "1 passed" in hidden, hidden
    assert "1 failed" in caught, caught
    assert " ".join(said.split()) in caught
    assert "1 passed" in fixed, fixed


def check_listing_does_not_load_it_and_a_run_offers_it_only_while_it_lasts(folder):
    def job(worker):
        return str(torch.ones(1).to("sim").device), torch.accelerator.is_available()

    before = resolve().name
    assert main(["list"]) == 0
    assert "torchbay.sim" not in sys.modules
    assert Engine(accelerator="sim:1").spawn(job) == [("sim:1", True)]
    assert (torch.sim.is_available(), torch.sim.current_device()) == (False, 0)
    assert resolve().name == before


def check_an_import_offers_it_for_good(folder):
    before = resolve().name
    importlib.import_module("torchbay.sim")
    Engine(accelerator="sim:1").spawn(lambda worker: None)
    assert (torch.sim.is_available(), resolve().name) == (True, before)


def check_it_is_refused_beside_a_vendors_device(folder):
    torch.utils.rename_privateuse1_backend("npu")
    assert_refused(folder, "'npu' has taken it")


def check_the_fixture_spares_a_real_gpu(folder):
    with mock.patch.object(torch.accelerator, "is_available", return_value=True):
        (shown,) = run_pytest(folder, USES_IT)
    assert "1 skipped" in shown
    assert "torchbay.sim" not in sys.modules


def assert_refused(folder, reason):
    with pytest.raises(ImportError, match=reason):
        importlib.import_module("torchbay.sim")
    with pytest.raises(MisconfigurationException, match=reason):
        resolve("sim")
    (shown,) = run_pytest(folder, USES_IT)
    assert reason in shown
    assert "1 skipped" in shown


CHECKS = {name: check for name, check in globals().copy().items() if name.startswith("check_")}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    cases = {name: partial(each, tmp_path_factory.mktemp("sim")) for name, each in CHECKS.items()}
    return in_forks(cases, tmp_path_factory.mktemp("forks"))


@needs_the_device
@pytest.mark.skipif(torch.accelerator.is_available(), reason="the fixture skips beside a GPU")
@pytest.mark.parametrize("name", CHECKS)
def test_presence(outcome, name):
    outcome(name)


@pytest.mark.skipif(torch.__version__ >= "2.10", reason="this torch can have the device")
def test_an_older_torch_is_refused(tmp_path):
    case = partial(assert_refused, tmp_path, "needs torch 2.10")
    in_forks({"old": case}, tmp_path)("old")
