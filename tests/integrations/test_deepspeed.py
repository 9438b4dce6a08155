"""Real DeepSpeed, on the simulated device."""

import pytest

from tests.integrations.chips import assert_trained, differ, needs
from tests.support.training import Tied, adam, assert_same, loader, plain_loop, seeded

pytestmark = [*needs("deepspeed"), *needs("accelerate")]
JOB = "tests.integrations.deepspeed_job"


@pytest.mark.parametrize("stage", range(4))
def test_each_stage_gives_the_cpus_weights(process, stage):
    assert process["returned"] == process["device"]
    assert_trained(process["stages"][stage], process["device"], "32-true")


def test_accelerates_plugin_uses_it(process):
    assert_trained(process["in accelerate"], process["device"], "32-true")


def test_it_computes_in_bf16(process):
    for result in process["bf16"]:
        assert_trained(result, process["device"], "bf16-mixed")


def test_it_resumes_exactly_with_dropout(process):
    for unbroken, resumed, without_random_state in process["resumed"]:
        assert_same(resumed, unbroken)
        assert differ(without_random_state, unbroken)


def test_the_configs_adam_trains_if_it_is_torchs_and_is_refused_if_it_is_compiled(process):
    wanted = plain_loop(seeded(Tied), loader(32, 8), optimizer=adam)
    assert_same(process["configured"], wanted, 1e-5)
    assert '"torch_adam": true' in process["compiled"]


def test_hooks_are_called(process):
    first, *rest = process["calls"]
    assert first == ("setup_environment", process["device"], "False")
    assert rest.count(("mark_step",)) == 4 * 2
    assert process["teardowns"] == 1


def test_another_backend_comes_too_late(process):
    assert f"too late: DeepSpeed has started on {process['device']}" in process["late"]
