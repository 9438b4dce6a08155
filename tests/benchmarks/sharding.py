"""What building, saving and loading a 1 GB model add to the peak memory of 4 CPU ranks."""

import contextlib
import functools
import gc
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from tests.benchmarks.ratios import ratios
from tests.support.processes import call
from torchbay import Engine

RANKS, BLOCKS, WIDTH, ROUNDS = 4, 60, 2048, 2
MODEL_BYTES = BLOCKS * (WIDTH + 1) * WIDTH * 4


def build(blocks=BLOCKS, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width)) for _ in range(blocks)))


def initialize(model):
    for block in model:
        block[0].reset_parameters()


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def peak(figures, name):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = resident("VmRSS")
    yield
    figures[name] = resident("VmHWM") - before


def save_and_load(worker, folder, parts, figures, label):
    for name, sharded in (("sharded", True), ("single file", False)):
        with peak(figures, f"{label}: {name}, save"):
            worker.save(folder / name, parts, sharded=sharded)
        with peak(figures, f"{label}: {name}, load"):
            worker.load(folder / name, parts)


def under_fsdp(worker, folder, **size):
    figures = {}
    with peak(figures, "fsdp: build from meta"):
        with torch.device("meta"):
            model = build(**size)
        model, optimizer = worker.prepare(model, torch.optim.Adam, initialize=initialize)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    worker.step(optimizer)
    optimizer.zero_grad()
    parts = {"model": model, "optimizer": optimizer}
    save_and_load(worker, folder, parts, figures, "fsdp, with Adam's state")
    optimizer.state.clear()
    with peak(figures, "fsdp: sharded, load into a new Adam, whose state is 0.50"):
        worker.load(folder / "sharded", parts)
    return figures


def under_ddp(worker, folder, **size):
    figures = {}
    # Frozen, so that four copies and their gradient buckets need not fit in one machine.
    model = worker.prepare(build(**size).requires_grad_(False))
    save_and_load(worker, folder, {"model": model}, figures, "ddp, weights only")
    return figures


def in_worker(worker, job, folder):
    job(worker, folder, blocks=2, width=8)  # So that imports are not counted.
    return job(worker, folder)


def one_round(folder):
    figures = {}
    for strategy, job in (("fsdp", under_fsdp), ("ddp", under_ddp)):
        engine = Engine(accelerator="cpu", devices=RANKS, strategy=strategy)
        first, *others = engine.spawn(functools.partial(in_worker, job=job, folder=folder))
        for name in first:
            most = max(each[name] for each in others)
            if "single file" in name:
                figures |= {f"{name}, rank 0": first[name], f"{name}, other ranks": most}
            else:
                figures[name] = max(first[name], most)
    return figures


def measure():
    if sys.platform != "linux":
        print("Peak memory is read from /proc, so it is measured on Linux only.", file=sys.stderr)
        return
    figures = {"the model": [MODEL_BYTES] * ROUNDS}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            # Or glibc would keep freed blocks, and a later step would seem to need none.
            allocator = {"MALLOC_MMAP_THRESHOLD_": "1000000"}
            found = call("tests.benchmarks.sharding:one_round", Path(folder), **allocator)
        for name, added in found.items():
            figures.setdefault(name, []).append(added)
    yield from ratios("Added peak memory of a rank", figures, "MiB", 2**-20)
