"""``torchbay demo``: a backend with no base class trains a classifier on real data.

The data is the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository), in the copy that scikit-learn ships.
"""

import argparse
import importlib
import json

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchbay.accelerators import registry as default_registry
from torchbay.cli.params import with_params
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices
from torchbay.trainer.trainer import Trainer

registry = default_registry.copy()

_BATCH = 64


@registry.register("sota", description="An example that runs on the CPU", override=True, cores=1)
class Sota:
    """There is no such chip: its devices are the CPU."""

    def __init__(self, cores: int) -> None:
        self.cores = cores

    def parse_devices(self, devices: Devices) -> list[int]:
        return list(range(devices)) if isinstance(devices, int) else devices

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        return [torch.device("cpu") for _ in devices]

    def auto_device_count(self) -> int:
        return self.cores

    def is_available(self) -> bool:
        return True


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


def digits() -> tuple[TensorDataset, TensorDataset]:
    """Four fifths of the images for training, and the rest held out."""
    try:
        data = importlib.import_module("sklearn.datasets").load_digits()
    except ImportError as error:
        raise MisconfigurationException(
            "The demo takes its data from scikit-learn, which is missing. Install torchbay's "
            "'demo' extra."
        ) from error
    images = torch.tensor(data.data, dtype=torch.float32) / 16
    labels = torch.tensor(data.target, dtype=torch.int64)
    held = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held], labels[~held]), TensorDataset(images[held], labels[held])


def run(options: argparse.Namespace) -> int:
    # A "sota" of the user's own goes before the example.
    names = default_registry if options.accelerator in default_registry else registry
    trainer = Trainer(
        accelerator=with_params(options.accelerator, options.params, names),
        devices=options.devices,
        max_epochs=20,
        progress=not options.json,
        registry=names,
    )
    train, held_out = digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    batch_size = max(1, _BATCH // trainer.world_size)
    history = trainer.fit(
        model,
        DataLoader(train, batch_size, shuffle=True),
        DataLoader(held_out, batch_size),
        step=step,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    )
    accuracy, devices = history[-1]["val/accuracy"], list(map(str, trainer.parallel_devices))
    if trainer.rank != 0:
        return 0
    if options.json:
        result = {"accelerator": options.accelerator, "device": devices[0], "devices": devices}
        print(json.dumps({"accuracy": accuracy, **result}))
        return 0
    note = " (an example that runs on the CPU)" if isinstance(trainer.accelerator, Sota) else ""
    print(f"backend:  {options.accelerator}{note}")
    print(f"devices:  {', '.join(devices)}")
    print("data:     UCI handwritten digits (Alpaydin and Kaynak), from scikit-learn")
    print(f"accuracy: {accuracy:.3f} on {len(held_out)} held-out images")
    return 0
