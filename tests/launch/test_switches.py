import importlib
import inspect
import pkgutil
import re

import pytest
import torch

from tests.support.processes import python
from torchbay.launch.switches import SWITCHES

# What can be set, and is not carried.
LEFT_OUT = {
    # These belong to one device's handles, and reading them starts its runtime.
    "backends.cuda.blas_workspace_size",
    "backends.cuda.cublas_workspace_size",
    "backends.cuda.cublaslt_workspace_size",
    # Read-only.
    "backends.quantized.supported_engines",
    "backends.xnnpack.enabled",
    # These set several of the others at once.
    *(f"backends.{each}.set_flags" for each in ("cudnn", "miopen", "mkldnn", "opt_einsum")),
}


def offered():
    """Whatever under torch.backends looks as if it could be set."""
    matmul = inspect.getsource(type(torch.backends.cuda.matmul).__setattr__)
    yield from (f"backends.cuda.matmul.{name}" for name in re.findall(r'== "(\w+)"', matmul))
    public = [each.name for each in pkgutil.iter_modules(torch.backends.__path__)]
    for name in [*(each for each in public if not each.startswith("_")), "cudnn.rnn"]:
        module = importlib.import_module(f"torch.backends.{name}")
        for member, value in vars(type(module)).items():
            if type(value).__name__ == "_FP32Precision":
                yield f"backends.{name}.{member}.fp32_precision"
            elif hasattr(type(value), "__set__") and getattr(value, "fset", True):
                yield from [] if member.startswith("_") else [f"backends.{name}.{member}"]
        for member in dir(getattr(module, "m", module)):
            if re.match(r"(set|enable|allow|preferred)_|[a-z]+_workspace_size", member):
                yield f"backends.{name}.{member}"
    if native := getattr(torch.backends, "python_native", None):
        yield from (f"backends.python_native.{each}.enabled" for each in native.all_dsls)


def test_every_switch_that_torch_offers_is_in_the_table():
    found = set(offered())
    assert len(found) > 30
    assert found - {each.name for each in SWITCHES} - LEFT_OUT == set()


# Each is set in turn, and the state so far is taken to a process that starts from the defaults.
FLIPPING = """
import os, pickle, sys, torch, warnings
from torchbay.launch.switches import SWITCHES, read_switches, write_switches
warnings.simplefilter("ignore")

def in_a_fork(work):
    source, sink = os.pipe()
    if not os.fork():
        try:
            os.write(sink, pickle.dumps(work()))
        finally:
            os._exit(0)
    os.close(sink)
    os.wait()
    return pickle.loads(os.read(source, 2**16))

def flipped(switch, value):
    switch.write(value)
    return read_switches()

def applied(settings):
    write_switches(settings)
    return read_switches()

start, moved = read_switches(), 0
for switch in SWITCHES:
    old = start.get(switch.name)
    new = not old if isinstance(old, bool) else None
    if "fp32_precision" in switch.name:
        new = "ieee" if old == "tf32" else "tf32"
    new = {"set_float32_matmul_precision": "medium", "set_default_dtype": torch.float64}.get(
        switch.name, new)
    if new is not None and "opt_einsum" not in switch.name:
        wanted = in_a_fork(lambda: flipped(switch, new))
        moved += wanted != start
        found = in_a_fork(lambda: applied(wanted))
        assert {name: found.get(name) for name in wanted} == wanted, switch.name
print(moved)
"""


@pytest.mark.slow
def test_each_switch_arrives_as_it_was_set():
    assert int(python("-c", FLIPPING).stdout) > 30
