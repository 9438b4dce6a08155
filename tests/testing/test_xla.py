"""The kit on the real torch_xla, whose kernels are not the CPU's and round in other ways."""

import importlib.util
import json

import pytest

from tests.support.processes import ROOT, python

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: run `tox -e oldest`"
)

# Not all, because XLA compiles every call. These have saved results, ties or extreme values.
OPERATORS = "mm,max,topk,elu,gelu,log_sigmoid,softmax,nll_loss,dropout"


def test_it_conforms_but_for_its_documented_differences():
    only = f"contract,runtime,{OPERATORS},backward,checkpoint,distributed"
    known = ["--expected-failures", ROOT / "docs/examples/xla-failures.txt"]
    command = ["-m", "torchbay", "check", "xla", "--json", "--only", only, *known]
    results = json.loads(python(*command, CPU_NUM_DEVICES="2").stdout)["results"]
    statuses = {each["name"]: each["status"] for each in results}
    assert [name for name in statuses if statuses[name] == "failed"] == ["copies", "max", "elu"]
    assert statuses["strategies"] == statuses["gradient_sync"] == "passed"
