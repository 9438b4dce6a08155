"""One model, trained in Lightning's Trainer and in Fabric."""

import os

import lightning
import torch

from tests.support.training import Tied, loader, seeded, sgd, step
from torchbay.integrations.lightning import fabric_kwargs, trainer_kwargs

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = seeded(Tied), set()

    def training_step(self, batch):
        self.seen.add((str(batch[0].device), self(batch[0]).dtype))
        return step(self.net, batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", step(self.net, batch)["loss"], batch_size=1, sync_dist=True)
        self.used_inference_mode = torch.is_inference_mode_enabled()

    def predict_step(self, batch):
        return self(batch[0])

    def forward(self, x):
        return self.net(x)

    def configure_optimizers(self):
        return sgd(self.parameters())


def share(devices):
    rank = int(os.environ.get("LOCAL_RANK", 0)) if devices > 1 else 0
    return torch.utils.data.DataLoader(list(loader(32, 8 // devices))[rank::devices], None)


def in_trainer(accelerator, devices, count, precision, strategy="auto"):
    module = Module()
    arguments = trainer_kwargs(accelerator, devices, precision=precision, strategy=strategy)
    lightning.Trainer(**arguments, **QUIET, max_epochs=1, use_distributed_sampler=False).fit(
        module, share(count)
    )
    return module.net, module.seen


def in_fabric(accelerator, devices, count, precision, strategy="auto"):
    fabric = lightning.Fabric(
        **fabric_kwargs(accelerator, devices, precision=precision, strategy=strategy)
    )
    fabric.launch()
    net, seen = seeded(Tied), set()
    net.register_forward_hook(lambda _, x, out: seen.add((str(out.device), out.dtype)))
    model, optimizer = fabric.setup(net, sgd(net.parameters()))
    for batch in share(count):
        optimizer.zero_grad()
        fabric.backward(step(model, fabric.to_device(batch))["loss"])
        optimizer.step()
    return net, seen
