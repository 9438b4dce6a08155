"""A whole fit on two processes under torchrun: set-up, one epoch, and its checkpoint."""

import functools
import itertools
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.benchmarks import tasks
from tests.benchmarks.problem import mlp, sgd, step
from tests.benchmarks.ratios import interleaved, ratios, timed
from tests.support.processes import agents, results
from torchbay import Trainer

#: The model, its data, the steps in a fit, and the rounds.
CASES = {
    "MLP": (mlp, tasks.points, 300, 9),
    "transformer": (tasks.transformer, tasks.sentences, 20, 5),
}


def by_hand(model, loader, folder):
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


def with_trainer(model, loader, folder):
    trainer = Trainer(accelerator="cpu", checkpoint_dir=folder, progress=False)
    assert trainer.world_size == 2
    trainer.fit(model, loader, step=step, optimizer=sgd)


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        loss = step(self.net, batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return sgd(self.parameters())


def with_lightning(model, loader, folder):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(Module(model), loader)


FITS = {
    "DDP by hand": by_hand,
    "torchbay Trainer": with_trainer,
    "Lightning Trainer": with_lightning,
}


def take_turns(folder):
    dist.init_process_group("gloo")
    logging.getLogger("lightning").setLevel(logging.ERROR)
    rank, numbers = dist.get_rank(), itertools.count()

    def turn(fit, make_model, loader):
        model, own = make_model(), folder / f"fit-{next(numbers)}"
        own.mkdir(exist_ok=True)
        dist.barrier()
        seconds = timed(fit, model, loader, own)()
        dist.barrier()
        if rank == 0:
            assert any(each.suffix in (".pt", ".ckpt") for each in own.rglob("*"))
            shutil.rmtree(own)
        return seconds

    figures = {}
    for name, (make_model, rows, steps, rounds) in CASES.items():
        for kind, loaders in tasks.loaders(rows(steps), rank).items():
            turns = {
                contender: functools.partial(turn, fit, make_model, loaders.of(contender))
                for contender, fit in FITS.items()
            }
            figures[f"{name}, {kind}"] = interleaved(turns, rounds)
    return figures


def measure():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with agents(f"{__name__}:take_turns", folder, nodes=1, per_node=2) as (agent,):
            assert agent.wait() == 0, (folder / "node-0.log").read_text()
        first, _ = results(folder, 2)
    for name, figures in first.items():
        yield from ratios(f"Fit with a checkpoint, two processes, {name}", figures, "ms", 1e3)
