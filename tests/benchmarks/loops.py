"""A whole run on one device and one thread, set-up included."""

import contextlib
import functools
import gc
import logging
import os
import random
import threading
import warnings

import accelerate
import ignite.engine
import ignite.metrics
import lightning
import torch

from tests.benchmarks import problem
from tests.benchmarks.lightning_peer import QUIET, Module
from tests.benchmarks.problem import mlp, sgd
from tests.benchmarks.ratios import interleaved, ratios, timed
from tests.benchmarks.turns import in_rounds, take_turns
from torchbay import Engine, Trainer

STEPS, STEPS_IN_A_TURN = 1000, 25
ROUNDS, ROUNDS_WITH_BAR = 11, 31


def plain(batches, step):
    model = mlp()
    problem.plain_loop(model, sgd(model.parameters()), batches, step)


def with_worker(batches, step):
    Engine(accelerator="cpu").spawn(
        lambda worker: problem.worker_loop(worker, *worker.prepare(mlp(), sgd), batches, step)
    )


def with_fabric(batches, step):
    fabric, model = lightning.Fabric(accelerator="cpu"), mlp()
    problem.fabric_loop(fabric, *fabric.setup(model, sgd(model.parameters())), batches, step)


def with_accelerate(batches, step):
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    prepared = accelerator.prepare(model, sgd(model.parameters()))
    problem.accelerate_loop(accelerator, *prepared, batches, step)


def with_trainer(batches, step, progress=False):
    Trainer(accelerator="cpu", progress=progress).fit(mlp(), batches, step=step, optimizer=sgd)


def with_bar(batches, step, terminal):
    with contextlib.redirect_stderr(terminal):
        with_trainer(batches, step, progress=True)


def with_ignite(batches, step):
    model = mlp()
    optimizer = sgd(model.parameters())

    # Not Ignite's own update function, so that every contender runs the same step.
    def update(_, batch):
        optimizer.zero_grad()
        loss = step(model, batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    trainer = ignite.engine.Engine(update)
    # The Trainer keeps a mean of the loss too.
    ignite.metrics.RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    trainer.run(batches, epoch_length=STEPS)


def with_lightning(batches, step):
    trainer = lightning.Trainer(enable_checkpointing=False, **QUIET)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(Module(mlp(), step), _OneLoader(batches) if type(batches) is list else batches)


class _OneLoader:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)

    def __len__(self):
        return len(self._batches)


@contextlib.contextmanager
def pseudo_terminal():
    screen, keyboard = os.openpty()

    def drain():
        with contextlib.suppress(OSError):  # The other end has closed.
            while os.read(screen, 65536):
                pass
        os.close(screen)

    threading.Thread(target=drain, daemon=True).start()
    with os.fdopen(keyboard, "w") as terminal:
        yield terminal


RUNS = {
    "plain loop": plain,
    "torchbay Worker": with_worker,
    "torchbay Trainer": with_trainer,
    "Ignite": with_ignite,
    "Fabric": with_fabric,
    "Accelerate": with_accelerate,
    "Lightning Trainer": with_lightning,
}


def one_round(make_loader, shuffler):
    runs = {name: functools.partial(run, make_loader()) for name, run in RUNS.items()}
    gc.collect()
    return take_turns(runs, STEPS_IN_A_TURN, shuffler)


def measure():
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    batches, shuffler = problem.make_batches(STEPS), random.Random(0)
    for kind, make_loader in problem.loaders(batches).items():
        figures = in_rounds(functools.partial(one_round, make_loader, shuffler), ROUNDS)
        yield from ratios(kind, figures, "µs", 1e6 / STEPS)
    # The bar has a thread, which would also run in the others' turns.
    with pseudo_terminal() as terminal:
        whole_runs = {
            "plain loop": timed(plain, batches, problem.step),
            "torchbay Trainer": timed(with_bar, batches, problem.step, terminal),
        }
        figures = interleaved(whole_runs, ROUNDS_WITH_BAR)
    yield from ratios("list, with a progress bar", figures, "µs", 1e6 / STEPS)
