"""Mid-epoch checkpoints that releases wrote, and what each release made of them when it resumed.

A folder is named for its release's commit. `write` made it, run with that release installed, and
its files are never written again.
"""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

import torchbay
from torchbay import CSVLogger, EarlyStopping, Trainer

FOLDER = Path(__file__).parent
DATA = torch.arange(22.0)[:, None].repeat(1, 2) / 22


class Shuffled(IterableDataset):
    def __iter__(self):
        order = torch.randperm(len(DATA)).tolist()
        while order:
            random.shuffle(order)
            yield DATA[order.pop(np.random.randint(len(order)))]


class Doubled(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


def time_first(rows):
    return torch.stack(rows, 1)


class Counting:
    """A loader with a state of its own."""

    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while self.taken < 6:
            self.taken += 1
            yield DATA.split(4)[self.taken - 1] + torch.rand(()) / 100
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


LOADERS = {
    "indexed": lambda: DataLoader(DATA, 4, shuffle=True),
    "list": lambda: list(DATA.split(4)),
    "stream": lambda: DataLoader(Shuffled(), 4),
    "time-first": lambda: DataLoader(Shuffled(), 4, collate_fn=time_first),
    "subclass": lambda: Doubled(DATA, 4, shuffle=True),
    "unbatched": lambda: DataLoader(
        DATA, None, sampler=BatchSampler(RandomSampler(DATA), 4, False)
    ),
    "stateful": Counting,
    "function": lambda: lambda worker: iter(DataLoader(Shuffled(), 4)),
}


def fit(name, folder, **options):
    """The samples that were trained on, the weights, the history and the early stopper's state.

    `name` is a kind of loader, and then any of "sharded", "two" (devices) and "kept", after dots.
    """
    kind, *traits = name.split(".")
    stopper, seen = EarlyStopping(patience=5), folder / "seen"
    shutil.rmtree(seen, ignore_errors=True)
    seen.mkdir(parents=True)

    def step(model, batch):
        rows = batch.T if kind == "time-first" and model.training else batch
        with (seen / os.environ.get("RANK", "0")).open("a") as file:
            print(*rows[:, 0].tolist() if model.training else [], file=file)
        return {"loss": (model(rows) - 1).square().mean(), "mean": rows.mean()}

    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 1))
    callbacks = [stopper, CSVLogger(folder / "log.csv")]
    if "kept" in traits:
        callbacks.append(torchbay.KeepCheckpoints(folder / "kept"))
    if "sharded" in traits:
        options["sharded_checkpoints"] = True
    devices = 2 if "two" in traits else 1
    history = Trainer(
        accelerator="cpu", devices=devices, checkpoint_dir=folder, callbacks=callbacks, **options
    ).fit(
        model,
        LOADERS[kind](),
        [DATA],
        step=step,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.05),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        resume=True,
    )
    return {
        "seen": [float(x) for rank in sorted(seen.iterdir()) for x in rank.read_text().split()],
        "weights": model[1].weight.flatten().tolist(),
        "history": history,
        "best": stopper.state_dict()["best"],
    }


def copy(source, target):
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def write(release, scratch, steps):
    """Add a checkpoint for each name in `steps`. It goes on from one that `scratch` has for it."""
    index = FOLDER / release / "resumed.json"
    results = json.loads(index.read_text()) if index.exists() else {}
    for name, count in steps.items():
        fit(name, scratch / name, max_steps=count)
        copy(scratch / name / "last.pt", index.with_name(f"{name}.pt"))
        results[name] = fit(name, scratch / name, max_epochs=2)
    index.write_text(json.dumps(results) + "\n")
