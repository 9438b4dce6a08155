"""A model so small that any cost of the layer around it shows."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def make_batches(count):
    return [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(count)]


class Stream(IterableDataset):
    def __init__(self, items):
        self._items = items

    def __iter__(self):
        return iter(self._items)


def loaders(batches):
    """By kind, a function that makes a loader of these batches."""
    samples = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    rows, size = list(zip(*samples.tensors, strict=True)), len(batches[0][0])
    return {
        "list": lambda: batches,
        "generator": lambda: (batch for batch in batches),
        "DataLoader": lambda: DataLoader(rows, size, shuffle=True),
        "DataLoader of a stream": lambda: DataLoader(Stream(rows), size),
        "DataLoader(batch_size=None)": lambda: DataLoader(batches, batch_size=None),
    }


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def step(model, batch):
    x, y = batch
    return cross_entropy(model(x), y)


def plain_loop(model, optimizer, batches, step=step):
    for batch in batches:
        optimizer.zero_grad()
        loss = step(model, batch)
        loss.backward()
        optimizer.step()


def worker_loop(worker, model, optimizer, batches, step=step):
    prepared_loop(worker, model, optimizer, worker.prepare_loader(batches), step)


def prepared_loop(worker, model, optimizer, batches, step=step):
    for batch in batches:
        optimizer.zero_grad()
        with worker.autocast():
            loss = step(model, batch)
        worker.backward(loss, weight=batches.weight)
        worker.step(optimizer)


def fabric_loop(fabric, model, optimizer, batches, step=step):
    for batch in batches:
        optimizer.zero_grad()
        loss = step(model, fabric.to_device(batch))
        fabric.backward(loss)
        optimizer.step()


def accelerate_loop(accelerator, model, optimizer, batches, step=step):
    from accelerate.utils import send_to_device

    for batch in batches:
        optimizer.zero_grad()
        loss = step(model, send_to_device(batch, accelerator.device))
        accelerator.backward(loss)
        optimizer.step()
