"""Fits on as many devices as the test asks for, with the same batch over all of them."""

import os

from tests.support.training import loader, sgd
from torchbay import Trainer


def train(model, step, optimizer=sgd, **options):
    devices = os.environ.get("DEVICES", "auto")
    trainer = Trainer(accelerator="cpu", devices=devices, max_epochs=2, **options)
    batches = loader(16, 8 // trainer.world_size)
    return trainer.fit(model, batches, step=step, optimizer=optimizer)
