"""Mid-epoch checkpoints that release 0.1.0 wrote, and what it made of them when it resumed.

The files come from `write`, run with that release installed. They are never written again.
"""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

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


LOADERS = {
    "indexed": lambda: DataLoader(DATA, 4, shuffle=True),
    "list": lambda: list(DATA.split(4)),
    "stream": lambda: DataLoader(Shuffled(), 4),
    "time-first": lambda: DataLoader(Shuffled(), 4, collate_fn=time_first),
    "subclass": lambda: Doubled(DATA, 4, shuffle=True),
    "unbatched": lambda: DataLoader(
        DATA, None, sampler=BatchSampler(RandomSampler(DATA), 4, False)
    ),
}


def fit(kind, folder, **limits):
    """The samples that were trained on, the weights, the history and the early stopper's state."""
    seen, stopper = [], EarlyStopping(patience=5)

    def step(model, batch):
        rows = batch.T if kind == "time-first" and model.training else batch
        seen.extend(rows[:, 0].tolist() if model.training else [])
        return {"loss": (model(rows) - 1).square().mean(), "mean": rows.mean()}

    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 1))
    callbacks = [stopper, CSVLogger(folder / "log.csv")]
    history = Trainer(accelerator="cpu", checkpoint_dir=folder, callbacks=callbacks, **limits).fit(
        model,
        LOADERS[kind](),
        [DATA],
        step=step,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.05),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        resume=True,
    )
    weights = model[1].weight.flatten().tolist()
    return {
        "seen": seen,
        "weights": weights,
        "history": history,
        "best": stopper.state_dict()["best"],
    }


def write(scratch):
    results = {}
    for kind in LOADERS:
        fit(kind, scratch / kind, max_steps=8)
        shutil.copy(scratch / kind / "last.pt", FOLDER / f"{kind}.pt")
        results[kind] = fit(kind, scratch / kind, max_epochs=2)
    (FOLDER / "resumed.json").write_text(json.dumps(results) + "\n")
