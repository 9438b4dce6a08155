"""The kit on backends whose devices are the CPU, most of them broken on purpose."""

import re
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from tests.support.backends import Host, Recording, registry_with
from torchbay import MisconfigurationException, Spec, UnknownNameError
from torchbay.testing import check_accelerator, conformance_tests
from torchbay.testing.checks.outcomes import Fault, Outcome
from torchbay.testing.checks.table import CHECKS, GROUPS
from torchbay.testing.running.execution import Executor


class Single(Host):
    def supported_strategies(self):
        return ["single"]


def chip(base=Single, **members):
    """It does not pickle, so it is checked in this process, which is quicker."""
    return type("Chip", (base,), {"lock": threading.Lock(), **members})()


def with_kernel(function, faulty):
    """A backend on which `faulty(function, *args)` runs in place of one of torch's functions."""

    class Fault(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            return faulty(func, *args, **kwargs) if func is function else func(*args, **kwargs)

    fault = Fault()
    return chip(
        setup_environment=lambda self, device: fault.__enter__(),
        teardown=lambda self: fault.__exit__(None, None, None),
    )


def wrong_gradient(tanh, x):
    return tanh(x).detach() + x - x.detach()


class Forgetful(Single):
    def setup_environment(self, device):
        self.hook = register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())

    def teardown(self):
        vars(self).pop("hook").remove()


class NeedsSetupFirst(Single):
    def setup(self, trainer):
        self.driver = None

    def setup_environment(self, device):
        return self.driver


class ClosesOnce(Single):
    is_open = True

    def teardown(self):
        assert self.is_open, "closed twice"
        self.is_open = False


class NoReduction(Host):
    def distributed_backend(self):
        all_reduce = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda t, *args, **kw: all_reduce(t.clone(), *args, **kw)
        build = DistributedDataParallel.__init__

        def without_averaging(ddp, *args, **kwargs):  # Its reducer calls no Python function.
            build(ddp, *args, **kwargs)
            ddp.register_comm_hook(None, noop_hook)

        DistributedDataParallel.__init__ = without_averaging
        return "gloo"


def on_meta(self, devices):
    return [torch.device("meta", index) for index in devices]


def without_autocast():
    return with_kernel(nn.functional.linear, lambda linear, *args: linear(*args).float())


BROKEN = {
    "protocol": (lambda: chip(tear_down=lambda self: None), "Did you mean 'teardown'"),
    "availability": (lambda: chip(is_available=lambda self: "yes"), "True or False"),
    "claims": (lambda: chip(supported_precisions=lambda self: ["fp8"]), "fp8"),
    "device_count": (lambda: chip(get_parallel_devices=lambda self, d: ["cpu"] * 2), "gave 2"),
    "parsing": (lambda: chip(get_parallel_devices=on_meta), "1 devices, but devices=2 gave"),
    "stats": (lambda: chip(get_device_stats=lambda self, device: {"heat": "high"}), "'high'"),
    "hook_order": (lambda: chip(NeedsSetupFirst), "setup_environment raised AttributeError"),
    "pickling": (chip, "cannot be sent"),
    "teardown": (lambda: chip(ClosesOnce), "closed twice"),
    "placement": (lambda: chip(get_parallel_devices=on_meta), "meta"),
    "forward": (lambda: with_kernel(torch.tanh, lambda tanh, x: tanh(x) * 1.01), "output differs"),
    "backward": (lambda: with_kernel(torch.tanh, wrong_gradient), "gradient of"),
    "optimizer": (lambda: chip(Forgetful), "unchanged"),
    "tied_weights": (
        lambda: with_kernel(nn.functional.embedding, lambda f, x, w, **kw: f(x, w.detach(), **kw)),
        "differs",
    ),
    "bf16-mixed": (without_autocast, "gave torch.float32"),
    "16-mixed": (without_autocast, "gave torch.float32"),
    "checkpoint": (
        lambda: chip(
            get_rng_state=lambda self, device: torch.ones(1),
            set_rng_state=lambda self, state, device: torch.manual_seed(5),
        ),
        "random draw",
    ),
    "random_sequence": (
        lambda: chip(manual_seed=lambda self, seed, device: torch.manual_seed(0)),
        "different seeds drew equal numbers",
    ),
    "tanh": (lambda: with_kernel(torch.Tensor.tanh, wrong_gradient), r"x.B, N..tanh.. with plain"),
    "transformer": (
        lambda: with_kernel(nn.functional.cross_entropy, lambda loss, *a, **kw: loss(*a) * 1.1),
        "list of losses",
    ),
}


@pytest.mark.parametrize("check", BROKEN)
def test_a_broken_backend_fails_with_a_remedy(check):
    build, said = BROKEN[check]
    report = check_accelerator(build(), only=check)
    (result,) = [each for each in report.results if each.name == check]
    assert (result.status, report.passed) == ("failed", False), str(report)
    assert re.search(said, result.detail)
    assert result.remedy
    assert result.reproduction
    with pytest.raises(pytest.fail.Exception, match=said):
        conformance_tests(build(), only=check)(check)


@pytest.mark.slow
def test_gradients_that_are_not_averaged_fail():
    report = check_accelerator(NoReduction(), only="all_reduce,gradient_sync")
    assert statuses(report, "failed") == ["all_reduce", "gradient_sync"], str(report)


@pytest.mark.slow
def test_the_cpu_conforms_and_is_called_the_cpu():
    # Of the operators, only plain samples: here the CPU is compared with itself.
    left_out = [name for name, check in CHECKS.items() if check.group in ("models", "distributed")]
    report = check_accelerator("cpu", only=[*GROUPS, "memory", *left_out], quick=True)
    assert report.passed, str(report)
    assert {"layer_norm", "lstm", "all_reduce", "strategies", "gradient_sync"} <= {
        *statuses(report, "passed")
    }
    assert report.notes[0].startswith("This backend's devices are the CPU")


def statuses(report, status):
    return [each.name for each in report.results if each.status == status]


def test_what_a_backend_does_not_claim_is_skipped_with_a_reason():
    unclaimed = ["stats", "loss_scaling", "bf16-mixed", "16-mixed", "all_reduce", "gradient_sync"]
    backend = chip(
        Recording,
        supported_precisions=lambda self: ["32-true"],
        supported_strategies=lambda self: ["single"],
    )
    report = check_accelerator(backend, only=unclaimed)
    assert report.passed, str(report)
    assert statuses(report, "skipped") == unclaimed
    assert all(each.detail for each in report.results)
    assert "no time limit: the backend does not pickle" in str(report)


def test_one_device_too_many_is_one_failure_and_starts_no_process():
    backend = chip(Host, get_parallel_devices=lambda self, devices: ["cpu"] * (len(devices) + 1))
    report = check_accelerator(backend)
    assert statuses(report, "failed") == ["device_count"]
    assert statuses(report, "passed") == ["protocol", "availability"]


def test_one_error_fails_one_check():
    backend = with_kernel(nn.functional.embedding, lambda *args, **kwargs: {}["driver"])
    report = check_accelerator(backend, only="embedding,forward,backward")
    (failure,) = [each for each in report.results if each.status == "failed"]
    assert (failure.name, failure.kind) == ("embedding", "crash")
    assert failure.blocks == ("forward", "backward")


@pytest.mark.filterwarnings("always:old firmware")
def test_a_repeated_warning_is_one_note(recwarn):
    backend = chip(setup_environment=lambda *_: warnings.warn("old firmware", stacklevel=1))
    assert str(check_accelerator(backend, only="neg,abs")).count("old firmware") == 1
    assert not recwarn.list


def test_a_quick_run_has_one_model_and_says_what_it_left_out():
    report = check_accelerator(chip(), only="models,neg", quick=True)
    neg, model = report.results[-2:]
    assert (neg.name, model.name) == ("neg", "transformer")
    assert [(each.dtype, each.variant) for each in neg.cells] == [("float32", "plain")]
    assert "This quick run left out half types" in str(report).splitlines()[0]


def test_absent_hardware_is_never_a_pass():
    absent = chip(is_available=lambda self: False, unavailable_reason=lambda self: "no card")
    report = check_accelerator(absent)
    assert not report
    assert all(each.status == "skipped" and "no card" in each.detail for each in report.results[1:])
    with pytest.raises(pytest.skip.Exception, match="no card"):
        conformance_tests(absent)("forward")


def test_an_unknown_name_is_an_error():
    with pytest.raises(UnknownNameError, match="Did you mean 'cpu'"):
        check_accelerator("cpuu")


class Counted(Single):
    def __init__(self, count, lock=None):
        self.count = count

    def auto_device_count(self):
        return self.count


def test_a_spec_stands_wherever_a_name_does():
    spec = Spec.of(Counted, count=0, lock=threading.Lock())
    report = check_accelerator(spec, only="device_count")
    assert (report.backend, statuses(report, "failed")) == ("Counted", ["device_count"])
    conformance_tests(spec.replace(count=2))("device_count")


def test_auto_is_judged_in_the_given_registry():
    def result(priority, **members):
        kind = type(chip(auto_priority=lambda self: priority, **members))
        report = check_accelerator("mine", registry=registry_with(mine=kind), only="auto")
        return report.results[-1].status

    assert [result(99), result(None), result(-1)] == ["passed", "skipped", "skipped"]
    assert result(-1, get_parallel_devices=on_meta) == "failed"  # It would train on the CPU.


def test_only_takes_groups_and_checks_and_adds_what_they_need():
    report = check_accelerator(chip(), only=["contract", " neg, abs"])
    names = [each.name for each in report.results]
    assert names[-5:] == ["teardown", "placement", "strided_copies", "neg", "abs"]
    assert report.notes[0].startswith("Only 14 of the")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"only": "operator"}, "Did you mean 'operators'"),
        ({"only": []}, "names no check"),
        ({"only": 3}, "names no check"),
        ({"only": "opinfo.add"}, "only in a full run"),
        ({"timeout": 0}, "timeout=0"),
        ({"full": True, "quick": True}, "both quick and full"),
        ({"full": "no"}, "full='no'"),
        ({"expected_failures": "nowhere.txt"}, "FileNotFoundError"),
        ({"expected_failures": ["stats"]}, "Give a UTF-8 text file"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, said):
    for run in (check_accelerator, conformance_tests):
        with pytest.raises(MisconfigurationException, match=said):
            run("cpu", **options)


def test_expected_failures_keep_a_run_green_and_stale_ones_are_named(tmp_path):
    path = tmp_path / "known.txt"
    path.write_bytes("\ufeff# Known\r\n\r\n pickling  # a lock\r\nparsing\r\nopinfo.add".encode())
    report = check_accelerator(chip(), only="contract", expected_failures=path)
    assert report.passed
    assert "pickling failed as expected" in str(report)
    assert report.notes[-1] == "These expected failures no longer fail: parsing."
    assert not check_accelerator(BROKEN["stats"][0](), only="contract", expected_failures=path)

    (mark,) = conformance_tests(chip(), expected_failures=path).pytestmark
    assert [case.values[0] for case in mark.args[1] if case.marks] == ["parsing", "pickling"]


def test_an_expected_failure_cannot_excuse_a_check_that_all_others_need(tmp_path, monkeypatch):
    def run(executor, check):
        fault = Fault("aten.copy_.default", "it is missing")
        is_wrong = check in ("hook_order", "placement")
        return Outcome("failed", faults=(fault,)) if is_wrong else Outcome("passed")

    monkeypatch.setattr(Executor, "run", run)
    (path := tmp_path / "known.txt").write_text("hook_order\nmm")
    report = check_accelerator(chip(), only="hook_order,mm", expected_failures=path)
    assert (report.passed, statuses(report, "failed")) == (False, ["hook_order", "placement"])
    assert report.notes[-1].endswith("may hide further faults: strided_copies, mm.")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"stats\nlayernorm\n", "line 2: 'layernorm' is not a check. Did you mean 'layer_norm'"),
        (b"placement", "the other checks depend on it"),
        ("stats".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_of_expected_failures_is_refused(tmp_path, content, said):
    (tmp_path / "known.txt").write_bytes(content)
    with pytest.raises(MisconfigurationException, match=said):
        check_accelerator("cpu", expected_failures=tmp_path / "known.txt")
