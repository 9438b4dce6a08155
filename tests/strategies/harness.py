"""Many programs in one launch. A rank takes its rows of each batch, so that the same program on
one process gives the answer to compare with.
"""

import warnings

import torch
from torch import nn

from tests.support.processes import torchrun
from torchbay import Engine, MisconfigurationException


def program(table, *strategies):
    def add(function):
        for at, strategy in enumerate(strategies or ["ddp"]):
            table[f"{function.__name__}-{at}"] = function, strategy
        return function

    return add


def batches(worker, steps=3):
    generator = torch.Generator().manual_seed(3)
    return [
        each.chunk(worker.world_size)[worker.rank]
        for each in torch.randn(steps, 12, 4, generator=generator)
    ]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4))


def train(worker, model, optimizer, loss=None, steps=3):
    for batch in batches(worker, steps):
        worker.backward(loss(batch) if loss else model(batch).square().mean())
        worker.step(optimizer)
        optimizer.zero_grad()
    return worker.state_dict(model)


def messages(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    return result, " ".join(str(each.message) for each in caught)


def refusal(function):
    try:
        function()
    except MisconfigurationException as error:
        return str(error)
    return "It was not refused."


def run_all(programs, **options):
    """In one rank of the job."""
    options = {"accelerator": "cpu", "timeout": 60, **options}
    return {
        name: Engine(strategy=strategy, **options).spawn(function)[0]
        for name, (function, strategy) in programs.items()
    }


def launch(target, folder, ranks):
    """Each result by name, and then by rank."""
    by_rank = torchrun(target, folder, nodes=1, per_node=ranks)
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


def alone(function, *args):
    return Engine(accelerator="cpu").spawn(function, *args)[0]
