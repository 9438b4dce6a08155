"""Whole processes: importing, getting two to their first step, and what their data costs."""

import functools
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.ratios import interleaved, ratios, timed
from tests.support.processes import loopback_store, python

IMPORTS = {
    "import torch": "import torch",
    "torchbay, and listing names": "import torchbay; list(torchbay.registry)",
    "torchbay's Trainer": "from torchbay import Trainer",
    "Accelerate": "import accelerate",
    "lightning.fabric": "import lightning.fabric",
    "lightning_fabric": "import lightning_fabric",
}

# Each rank prints the time at which its first step ended.
_COMMON = "import time\nfrom tests.benchmarks.problem import *\n"
_FABRIC = """
fabric, model = Fabric(accelerator="cpu", strategy="ddp", devices=2), mlp()
fabric.launch()
fabric_loop(fabric, *fabric.setup(model, sgd(model.parameters())), make_batches(1))
print(f"{time.time()} ", end="", flush=True)
fabric.barrier()
"""
# Fabric is also shipped as a package of its own, which does not import Lightning's Trainer.
FABRICS = ["lightning.fabric", "lightning_fabric"]
FIRST_STEPS = {name: f"from {name} import Fabric{_FABRIC}" for name in FABRICS} | {
    "torchbay": """
from torchbay import Engine
def train(worker):
    worker_loop(worker, *worker.prepare(mlp(), sgd), make_batches(1))
    print(f"{time.time()} ", end="", flush=True)
Engine(accelerator="cpu", devices=2).spawn(train)
""",
}


def to_first_step(name):
    with tempfile.TemporaryDirectory() as folder, loopback_store() as address:
        script = Path(folder, "train.py")
        script.write_text(_COMMON + FIRST_STEPS[name])
        started = time.time()
        first, second = map(float, python(script, **address).stdout.split())
    return max(first, second) - started


DATA_BYTES = 10**9

# Both ranks read all the data, and rank 0 is the script.
# PSS counts a shared page once in the sum over processes.
_SHARING = """
import os, sys, numpy, psutil, torch, torchbay

def read(worker, tensor, array, batches):
    tensor.sum(), array.sum(), [each.sum() for each in batches]
    worker.barrier()
    own = psutil.Process().memory_full_info()
    worker.barrier()
    return own.rss - own.shared, own.pss

third = int(sys.argv[1]) // 12
data = torch.ones(third), numpy.ones(third, "f4"), [torch.ones(third // 5000) for _ in range(5000)]
before = psutil.Process().memory_full_info().pss
private, shares = zip(*torchbay.Engine(accelerator="cpu", devices=2).spawn(read, *data))
print(private[1], sum(shares) - before)
"""


def growth_with_data(rounds):
    """What the data adds to a launch: to rank 1's private memory, and to the whole job's."""
    figures = {"the data": [], "rank 1's private memory": [], "the whole job": []}
    for _ in range(rounds):
        empty, full = (python("-c", _SHARING, size).stdout.split() for size in (0, DATA_BYTES))
        growth = [int(large) - int(small) for small, large in zip(empty, full, strict=True)]
        for each, figure in zip(figures.values(), [DATA_BYTES, *growth], strict=True):
            each.append(figure)
    return figures


def measure():
    imports = {name: timed(python, "-c", source) for name, source in IMPORTS.items()}
    yield from ratios("Import", interleaved(imports, 7), "ms", 1e3)
    starts = {name: functools.partial(to_first_step, name) for name in FIRST_STEPS}
    figures = interleaved(starts, 7)
    for name in FABRICS:
        pair = {each: figures[each] for each in (name, "torchbay")}
        yield from ratios("Start", pair, "ms", 1e3)
    if sys.platform == "linux":  # Only Linux reports PSS.
        yield from ratios("Memory of a launch", growth_with_data(3), "MB", 1e-6)
