"""A step on two processes. All contenders take turns in one pair, over one gloo group."""

import functools
import os

import attrs
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.benchmarks import problem
from tests.benchmarks.problem import mlp, sgd
from tests.benchmarks.ratios import interleaved, ratios, timed
from torchbay import Engine
from torchbay.strategies import DDP

WORDS, WIDTH = 4096, 384
PLAIN, SEARCHING = "torch's DDP", "torch's DDP, find_unused_parameters=True"


def transformer():
    """10.2 million parameters."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True) for _ in range(4))
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS), nn.Flatten(0, 1)
    )


def sentences(count):
    return [(torch.randint(WORDS, (4, 32)), torch.randint(WORDS, (128,))) for _ in range(count)]


@attrs.frozen
class Case:
    name: str
    model: object
    batches: object
    steps: int
    rounds: int
    strategy: DDP
    baseline: str


FAST = DDP(find_unused_parameters=False)
CASES = [
    Case("MLP, find_unused_parameters=False", mlp, problem.make_batches, 100, 61, FAST, PLAIN),
    Case("MLP, default", mlp, problem.make_batches, 100, 61, DDP(), SEARCHING),
    Case("transformer, default", transformer, sentences, 2, 41, DDP(), PLAIN),
]


def peers(parts):
    import accelerate
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    # The peers read these, but find the group made and so open nothing.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()]
    )
    fabric.launch()
    accelerator = accelerate.Accelerator(cpu=True)
    assert fabric.world_size == accelerator.num_processes == 2
    return {
        "Fabric": (problem.fabric_loop, fabric, *fabric.setup(*parts())),
        "Accelerate": (problem.accelerate_loop, accelerator, *accelerator.prepare(*parts())),
    }


def take_turns(worker, case):
    def parts(wrap=lambda model: model):
        model = wrap(case.model())
        return model, sgd(model.parameters())

    def by_hand(searches):
        wrap = functools.partial(DistributedDataParallel, find_unused_parameters=searches)
        return problem.plain_loop, *parts(wrap)

    loops = {
        case.baseline: by_hand(case.baseline == SEARCHING),
        "torchbay Worker": (problem.worker_loop, worker, *worker.prepare(case.model(), sgd)),
    }
    # The peers run torch's plain DDP.
    loops |= peers(parts) if case.baseline == PLAIN else {PLAIN: by_hand(False)}
    batches = case.batches(case.steps)

    def together(*loop):
        worker.barrier()
        return timed(*loop, batches)()

    turns = {name: functools.partial(together, *each) for name, each in loops.items()}
    return interleaved(turns, case.rounds)


def measure():
    for case in CASES:
        engine = Engine(accelerator="cpu", devices=2, strategy=case.strategy)
        figures = engine.spawn(take_turns, case)[0]
        yield from ratios(f"Step, two processes, {case.name}", figures, "µs", 1e6 / case.steps)
