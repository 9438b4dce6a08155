"""Real Accelerate, on the simulated device."""

import pytest
import torch

from tests.integrations.chips import assert_trained, differ, needs
from tests.support.training import assert_same

pytestmark = [*needs("accelerate"), *needs("deepspeed")]
JOB = "tests.integrations.accelerate_job"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_it_gives_the_cpus_weights_with_an_optimizer_that_was_built_first(process, precision):
    assert_trained(process[precision], process["device"], precision)


def test_it_resumes_exactly_with_dropout(process):
    unbroken, resumed, reseeded = process["resumed"]
    assert_same(resumed, unbroken)
    assert differ(reseeded, unbroken)


def test_the_backend_is_set_up_and_torn_down_once_and_marks_each_step(process):
    first, *rest = process["calls"]
    assert first == ("setup_environment", process["device"], "False")
    assert rest == [("mark_step",)] * (3 * 4 * 2)
    assert process["teardowns"] == 1


def test_one_process(runs):
    (found,) = runs[1]
    assert (found["cpu"], found["by name"]) == ("cpu", "sim:0")
    assert "torchrun --nproc-per-node=2" in found["two devices"]
    assert "too late: Accelerate is set up for sim:1" in found["late"]
    assert "Call set_accelerator" in found["deepspeed"]
    assert "would compute in float32" in found["fp16 on the CPU"]


def test_random_state_that_the_module_lacks_is_saved_or_refused(runs):
    assert runs[1][0]["draws"][0] == runs[1][0]["draws"][1]
    (found,) = runs[1]
    assert torch.equal(found["hooked state"], torch.tensor([7]))
    assert "has another" in found["unreachable generator"]


def test_two_processes(runs):
    for found in runs[2]:
        assert found["gathered"] == list(range(7))
        assert "gives 1 device(s), but torchrun started 2" in found["one device"]
        assert "would ignore FSDP" in found["fsdp"]
        assert "too late" in found["late"]
        assert "1 process(es), not for" in found["late"]
