"""A whole fit on two processes under torchrun: set-up, one epoch, and its checkpoint."""

import functools
import gc
import itertools
import logging
import random
import shutil
import tempfile
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from tests.benchmarks import tasks
from tests.benchmarks.lightning_peer import QUIET, Module
from tests.benchmarks.problem import mlp, sgd
from tests.benchmarks.ratios import ratios
from tests.benchmarks.turns import in_rounds, take_turns
from tests.support.processes import agents, results
from torchbay import Trainer

#: The model, its data, the steps in a fit and in a turn, and the rounds.
CASES = {
    "MLP": (mlp, tasks.points, 300, 30, 11),
    "transformer": (tasks.transformer, tasks.sentences, 20, 1, 11),
}


def by_hand(model, loader, folder, step):
    wrapped, optimizer = DistributedDataParallel(model), sgd(model.parameters())
    total = torch.zeros(())
    for batch in loader:
        optimizer.zero_grad()
        loss = step(wrapped, batch)
        loss.backward()
        optimizer.step()
        total += loss.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / "last.pt")
    dist.barrier()


def with_trainer(model, loader, folder, step):
    shard = False if isinstance(loader.dataset, IterableDataset) else None
    trainer = Trainer(accelerator="cpu", checkpoint_dir=folder, progress=False, shard=shard)
    assert trainer.world_size == 2

    def step_without_hooks(model, batch):
        # Our hooks on every optimizer in the process must not slow the others' turns.
        hooks = trainer._current.worker._stepper
        hooks.is_stepping = True
        loss = step(model, batch)
        hooks.is_stepping = False
        return loss

    trainer.fit(model, loader, step=step_without_hooks, optimizer=sgd)


class Logging(Module):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss


def with_lightning(model, loader, folder, step):
    trainer = lightning.Trainer(devices=2, strategy="ddp", default_root_dir=folder, **QUIET)
    trainer.fit(Logging(model, step), loader)


FITS = {
    "DDP by hand": by_hand,
    "torchbay Trainer": with_trainer,
    "Lightning Trainer": with_lightning,
}


def run_rounds(folder):
    dist.init_process_group("gloo")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    # Both ranks shuffle alike, so their collectives pair up.
    rank, numbers, shuffler = dist.get_rank(), itertools.count(), random.Random(0)

    def one_round(make_model, loaders, steps_in_a_turn):
        folders = {name: folder / f"fit-{next(numbers)}" for name in FITS}
        for each in folders.values():
            each.mkdir(exist_ok=True)
        fits = {
            name: functools.partial(fit, make_model(), loaders.of(name), folders[name])
            for name, fit in FITS.items()
        }
        gc.collect()
        dist.barrier()
        seconds = take_turns(fits, steps_in_a_turn, shuffler)
        dist.barrier()
        for each in folders.values() if rank == 0 else ():
            assert any(file.suffix in (".pt", ".ckpt") for file in each.rglob("*"))
            shutil.rmtree(each)
        return seconds

    figures = {}
    for name, (make_model, rows, steps, steps_in_a_turn, rounds) in CASES.items():
        for kind, loaders in tasks.loaders(rows(steps), rank).items():
            each_round = functools.partial(one_round, make_model, loaders, steps_in_a_turn)
            figures[f"{name}, {kind}"] = in_rounds(each_round, rounds)
    return figures


def measure():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with agents(f"{__name__}:run_rounds", folder, nodes=1, per_node=2) as (agent,):
            assert agent.wait() == 0, (folder / "node-0.log").read_text()
        first, _ = results(folder, 2)
    for name, figures in first.items():
        yield from ratios(name, figures, "ms", 1e3)
