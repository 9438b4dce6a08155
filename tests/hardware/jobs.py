"""What is run on an accelerator, each in a process of its own, and compared with the CPU."""

import functools
import importlib
import os

import torch
import torch.distributed as dist
from torch import nn

from tests.support.training import adam, assert_same, fit, loader, net, plain_loop
from torchbay import Engine, WorkerError, resolve
from torchbay.distributed.groups import join
from torchbay.strategies import DDP, Process

# TPUs multiply float32 matrices in bfloat16.
TOLERANCES = {"tpu": 2e-2}


def on_backend(job):
    """Give the job the backend's name and its tolerance. It returns why it skipped, if it did."""

    @functools.wraps(job)
    def run(folder):
        if package := os.environ.get("DEVICE_PACKAGE"):
            importlib.import_module(package)
        name = os.environ["BACKEND"]
        return job(name, TOLERANCES.get(name, 1e-4), folder)

    return run


def on_cpu(batch=8):
    return plain_loop(net(), loader(45, batch))


@on_backend
def one_device(name, tolerance, folder):
    found, _ = fit(net(), loader(45, 8), loader(5, 2), accelerator=name, devices=1)
    assert_same(found, on_cpu(), tolerance)


@on_backend
def resume(name, tolerance, folder):
    def noisy(**options):
        model, batches = net(nn.Dropout(0.5)), loader(26, 8, shuffle=True)
        recipe = {"accelerator": name, "devices": 1, "optimizer": adam, "max_epochs": 2}
        return fit(model, batches, **recipe, **options)[0]

    noisy(checkpoint_dir=folder, max_steps=3)
    assert_same(noisy(checkpoint_dir=folder, resume=True), noisy(), 1e-6)


@on_backend
def mixed_precision(name, tolerance, folder):
    def output_type(worker):
        with worker.autocast():
            return worker.prepare(net())(torch.ones(1, 6, device=worker.device)).dtype

    types = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
    claims = getattr(resolve(name, 1).accelerator, "supported_precisions", types.keys)()
    for precision in types.keys() & claims:
        where = {"accelerator": name, "devices": 1, "precision": precision}
        assert Engine(**where).spawn(output_type) == [types[precision]]
        wanted, _ = fit(net(), loader(45, 8), precision=precision)
        assert_same(fit(net(), loader(45, 8), **where)[0], wanted, 3e-2)
    return None if types.keys() & claims else f"{name} has no mixed precision"


@on_backend
def all_devices(name, tolerance, folder):
    placement = resolve(name)
    if (count := len(placement.parallel_devices)) == 1:
        return f"{name} has one device"
    strategies = getattr(placement.accelerator, "supported_strategies", lambda: ["ddp"])()
    # XLA's SPMD comes last, since it keeps the chips in this process.
    wanted = ["ddp", "fsdp"] if name in ("cuda", "xpu") else sorted({*strategies} - {"single"})
    for strategy in wanted:
        found, _ = fit(net(), loader(45, 4), accelerator=name, strategy=strategy)
        assert_same(found, on_cpu(4 * count), tolerance)
    return None


class OneCard:
    """The backend's first device, as often as it is asked for."""

    def __init__(self, name):
        (self.device,) = resolve(name, 1).parallel_devices

    def parse_devices(self, devices):
        return devices

    def get_parallel_devices(self, devices):
        return [self.device] * devices

    def auto_device_count(self):
        return 2

    def is_available(self):
        return True

    def distributed_backend(self):
        return os.environ.get("GLOO", "gloo")


def try_collectives(worker, is_sharding):
    one, two = (torch.ones(size, device=worker.device) for size in (1, 2))
    dist.all_reduce(one)
    dist.broadcast(one, 0)
    if is_sharding:
        dist.all_gather_into_tensor(two, one)
        dist.reduce_scatter_tensor(one, two, dist.ReduceOp.AVG)


def two_ranks_on_one_card(name, tolerance, strategy):
    if name in ("tpu", "xla", "hpu", "mps"):
        return f"two processes cannot share a {name} device over gloo"
    try:
        Engine(accelerator=OneCard(name)).spawn(try_collectives, strategy == "fsdp")
    except WorkerError as error:
        return f"gloo lacks a collective for {name} tensors: {str(error).splitlines()[0]}"
    found, _ = fit(net(), loader(45, 4), accelerator=OneCard(name), strategy=strategy)
    assert_same(found, on_cpu(), tolerance)
    return None


@on_backend
def ddp_on_one_card(name, tolerance, folder):
    return two_ranks_on_one_card(name, tolerance, "ddp")


@on_backend
def fsdp_on_one_card(name, tolerance, folder):
    return two_ranks_on_one_card(name, tolerance, "fsdp")


class GroupOfOne(DDP):
    """By itself, one device makes no process group."""

    def launch(self, config, task):
        place = {"rank": 0, "local_rank": 0, "size": 1, "timeout": config.timeout}
        (device,) = config.devices
        return [
            task(Process(device, lambda: join(config.backend, device, dist.HashStore(), **place)))
        ]


@on_backend
def one_rank_job(name, tolerance, folder):
    def collectives(worker):
        own = torch.ones(2, device=worker.device)
        worker.barrier()
        total, (gathered,) = worker.all_reduce(own, "sum"), worker.all_gather(own)
        return worker.distributed_backend, total.tolist(), gathered.tolist()

    if name in ("tpu", "xla", "mps"):
        return f"{name} does not use torch.distributed"
    where = {"accelerator": name, "devices": 1, "strategy": GroupOfOne()}
    ((carrier, total, gathered),) = Engine(**where).spawn(collectives)
    assert carrier == "nccl" if name == "cuda" else carrier
    assert total == gathered == [1, 1]
    assert_same(fit(net(), loader(45, 8), **where)[0], on_cpu(), tolerance)
    return None
