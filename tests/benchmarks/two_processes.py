"""A step on two processes. All contenders take turns in one pair, over one gloo group."""

import functools
import os

import attrs
from torch.nn.parallel import DistributedDataParallel

from tests.benchmarks import problem, tasks
from tests.benchmarks.problem import mlp, sgd
from tests.benchmarks.ratios import interleaved, ratios, timed
from torchbay import Engine
from torchbay.strategies import DDP

OURS = "torchbay Worker"
PLAIN, SEARCHING = "DDP", "DDP, searching"


@attrs.frozen
class Case:
    name: str
    model: object
    rows: object
    steps: int
    rounds: int
    strategy: DDP


FAST = DDP(find_unused_parameters=False)
CASES = [
    Case("MLP, not searching", mlp, tasks.points, 100, 41, FAST),
    Case("MLP", mlp, tasks.points, 100, 41, DDP()),
    Case("transformer", tasks.transformer, tasks.sentences, 2, 41, DDP()),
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
        PLAIN: by_hand(False),
        OURS: (problem.prepared_loop, worker, *worker.prepare(case.model(), sgd)),
    }
    # The peers run torch's plain DDP, so they are measured once for each model.
    loops |= {SEARCHING: by_hand(True)} if case.name == "MLP" else peers(parts)

    def together(name, *loop):
        # Our hooks on every optimizer in the process must not slow the others.
        worker._stepper.is_stepping = name != OURS
        worker.barrier()
        return timed(*loop)()

    figures = {}
    for kind, loaders in tasks.loaders(case.rows(case.steps), worker.rank).items():
        prepared = attrs.evolve(
            loaders,
            ours=worker.prepare_loader(loaders.ours, shard=False if kind == "stream" else None),
        )
        turns = {
            name: functools.partial(together, name, *each, prepared.of(name))
            for name, each in loops.items()
        }
        figures[kind] = interleaved(turns, case.rounds)
    return figures


def measure():
    for case in CASES:
        engine = Engine(accelerator="cpu", devices=2, strategy=case.strategy)
        for kind, figures in engine.spawn(take_turns, case)[0].items():
            measure = f"{case.name}, {kind}"
            yield from ratios(measure, figures, "µs", 1e6 / case.steps)
