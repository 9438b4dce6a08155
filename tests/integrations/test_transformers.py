"""Real Transformers and a small GPT-2, on the simulated device."""

import pytest
import torch

from tests.integrations.chips import DTYPES, differ, needs
from tests.support.training import assert_same

pytestmark = needs("transformers")
JOB = "tests.integrations.transformers_job"


@pytest.mark.parametrize("precision", DTYPES)
def test_it_gives_the_cpus_weights_and_keeps_them_tied(runs, process, precision):
    result = process[precision]
    assert result["seen"] == {(process["device"], DTYPES[precision])}
    assert result["tied"]
    assert_same(result["weights"], runs[1][0]["cpu"], 1e-5 if precision == "32-true" else 2e-3)


def test_it_resumes_exactly_with_dropout(process):
    for weights in process["resumed"]:
        assert_same(weights, process["unbroken"])
    assert differ(process["other seed"], process["unbroken"])


def test_hooks_are_called(process):
    device, rank, size = (str(process[key]) for key in ("device", "rank", "size"))
    assert process["calls"] == [
        ("setup_environment", device, "False"),
        ("setup", device, rank, rank, size),
        *[("mark_step",)] * (6 * 3),
        ("synchronize",),
    ]
    assert process["teardowns"] == 1


def test_evaluation_gathers_over_the_processes(runs, process):
    assert process["evaluated"] == pytest.approx(runs[1][0]["evaluated"], abs=0.05)


def test_calls_in_the_wrong_order_are_refused(process):
    assert "no backend yet" in process["too early"]
    assert "training_kwargs was called too late" in process["late"]


def test_only_a_device_with_its_own_generator_needs_the_callback(runs):
    assert runs[1][0]["host"]["seen"] == {("cpu", torch.bfloat16)}
    assert "callbacks=[BackendCallback()]" in runs[1][0]["no callback"]


def test_arguments_that_would_make_lone_jobs_are_refused(runs):
    for found in runs[2]:
        assert "1 process(es), not for" in found["replaced"]
        assert "dataclasses.replace" in found["no callback, replaced"]
