"""A whole run on one device and one thread, set-up included."""

import contextlib
import functools
import logging
import os
import threading
import warnings

import accelerate
import ignite.engine
import ignite.metrics
import lightning
import torch

from tests.benchmarks import problem
from tests.benchmarks.lightning_peer import QUIET, Module
from tests.benchmarks.problem import mlp, sgd, step
from tests.benchmarks.ratios import interleaved, ratios, timed
from torchbay import Engine, Trainer

STEPS = 1000
ROUNDS = 51


def plain(batches):
    model = mlp()
    problem.plain_loop(model, sgd(model.parameters()), batches)


def with_worker(batches):
    Engine(accelerator="cpu").spawn(
        lambda worker: problem.worker_loop(worker, *worker.prepare(mlp(), sgd), batches)
    )


def with_fabric(batches):
    fabric, model = lightning.Fabric(accelerator="cpu"), mlp()
    problem.fabric_loop(fabric, *fabric.setup(model, sgd(model.parameters())), batches)


def with_accelerate(batches):
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    prepared = accelerator.prepare(model, sgd(model.parameters()))
    problem.accelerate_loop(accelerator, *prepared, batches)


def with_trainer(batches, progress=False):
    Trainer(accelerator="cpu", progress=progress).fit(mlp(), batches, step=step, optimizer=sgd)


def with_bar(batches, terminal):
    with contextlib.redirect_stderr(terminal):
        with_trainer(batches, progress=True)


def with_ignite(batches):
    model = mlp()
    optimizer = sgd(model.parameters())

    # Quicker than Ignite's own update function, which also sets the model's mode in each step.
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


def with_lightning(batches):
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


def measure():
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with pseudo_terminal() as terminal:
        runs = {
            "plain loop": plain,
            "torchbay Worker": with_worker,
            "torchbay Trainer": with_trainer,
            "torchbay Trainer, with bar": functools.partial(with_bar, terminal=terminal),
            "Ignite": with_ignite,
            "Fabric": with_fabric,
            "Accelerate": with_accelerate,
            "Lightning Trainer": with_lightning,
        }
        for kind, make in problem.loaders(problem.make_batches(STEPS)).items():
            contenders = {name: timed(_on_a_new_loader, run, make) for name, run in runs.items()}
            figures = interleaved(contenders, ROUNDS)
            yield from ratios(f"Step, one process, {kind}", figures, "µs", 1e6 / STEPS)


def _on_a_new_loader(run, make):
    run(make())
