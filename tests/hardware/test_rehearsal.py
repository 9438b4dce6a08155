"""The jobs for real hardware, on the simulated device, so that they stay in working order."""

import pytest

from tests.support.processes import call

pytestmark = pytest.mark.slow


def rehearse(folder):
    from tests.hardware import jobs

    chosen = jobs.one_device, jobs.resume, jobs.mixed_precision, jobs.ddp_on_one_card
    return [job(folder) for job in (*chosen, jobs.one_rank_job)]


def test_none_fails_or_skips(tmp_path):
    variables = {"BACKEND": "sim", "DEVICE_PACKAGE": "tests.support.sim", "GLOO": "simgloo"}
    assert call(f"{__name__}:rehearse", tmp_path, **variables) == [None] * 5
