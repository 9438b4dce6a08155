"""``pytest -m hardware``: the accelerator of this machine, against the CPU.

Besides the kit, it runs a fit, a resume and each mixed precision on one device, each strategy on
all devices, ``ddp`` and ``fsdp`` as two gloo ranks on the first device, and a process group of one
rank, which on CUDA uses NCCL. What cannot run is skipped with the reason.
"""

import os
import warnings

import pytest

from tests.support.processes import ROOT, call, python
from torchbay import registry, resolve
from torchbay.integrations.xla.chips import count_tpu_devices

pytestmark = pytest.mark.hardware

JOBS = [
    "one_device",
    "resume",
    "mixed_precision",
    "all_devices",
    "ddp_on_one_card",
    "fsdp_on_one_card",
    "one_rank_job",
]


@pytest.fixture(scope="module")
def variables():
    """The environment of a process that runs on the accelerator."""
    if count_tpu_devices():  # The other tests keep torch_xla on its CPU runtime.
        return {"BACKEND": "tpu", "PJRT_DEVICE": "TPU", "TPU_SKIP_MDS_QUERY": ""}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        name = os.environ.get("TORCHBAY_HARDWARE") or resolve().name
    if name == "cpu":
        reasons = [registry.get(each).unavailable_reason() for each in ("gpu", "hpu", "tpu")]
        pytest.skip(f"needs an accelerator: {'; '.join(reasons)}")
    return {"BACKEND": name, "NCCL_SOCKET_IFNAME": "lo"}


def test_it_conforms(variables):
    name = variables["BACKEND"]
    known = ["--expected-failures", ROOT / "docs/examples/xla-failures.txt"] * (name == "tpu")
    assert (
        "conforms"
        in python("-m", "torchbay", "check", name, *known, timeout=3600, **variables).stdout
    )


@pytest.mark.parametrize("job", JOBS)
def test_it_matches_the_cpu(variables, job, tmp_path):
    if reason := call(f"tests.hardware.jobs:{job}", tmp_path, **variables):
        pytest.skip(reason)
