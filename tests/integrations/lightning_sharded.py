"""Lightning under torchrun, on the CPU: the simulated device has no streams for FSDP."""

import lightning
import torch
from torch.distributed.tensor import DTensor

from tests.integrations.chips import rank, refusal
from tests.integrations.lightning_models import QUIET, Module, in_fabric, in_trainer, share
from tests.support.training import Tied, adam, plain_loop, seeded
from torchbay.integrations.lightning import fabric_kwargs, trainer_kwargs


def whole(net):
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each
        for name, each in net.state_dict().items()
    }


def outcome(run, strategy, precision):
    net, seen = run("cpu", "auto", 2, precision, strategy)
    is_split = all(isinstance(each, DTensor) for each in net.parameters())
    return {"weights": whole(net), "tied": net.is_tied, "seen": seen, "is_split": is_split}


def fitted(epochs, module=None, checkpoint=None):
    module = module or Module()
    with torch.no_grad():
        module.net.head.bias.add_(rank())  # Rank 0's weights must win.
    options = {"max_epochs": epochs, "use_distributed_sampler": False, "gradient_clip_val": 0.1}
    trainer = lightning.Trainer(**trainer_kwargs("cpu", strategy="fsdp"), **QUIET, **options)
    trainer.fit(module, share(2), share(2), ckpt_path=checkpoint)
    return trainer, module


def job(folder):
    cases = [("auto", "32-true"), ("fsdp", "32-true"), ("fsdp", "bf16-mixed")]
    found = {
        (run.__name__, *case): outcome(run, *case)
        for run in (in_trainer, in_fabric)
        for case in cases
    }
    found["unbroken"] = whole(fitted(2)[1].net)
    fitted(1)[0].save_checkpoint(folder / "first.ckpt")
    trainer, module = fitted(2, checkpoint=folder / "first.ckpt")
    found["predicted"] = trainer.predict(module, share(2))[0]
    found["resumed"] = whole(module.net)
    trainer.save_checkpoint(folder / "last.ckpt")
    found["loaded"] = Module.load_from_checkpoint(folder / "last.ckpt").net.state_dict()

    manual = Module()
    manual.automatic_optimization = False
    trainer = lightning.Trainer(**trainer_kwargs("cpu", strategy="fsdp"), **QUIET, max_epochs=1)
    found["manual"] = refusal(trainer.fit, manual, share(2))

    fabric, net = lightning.Fabric(**fabric_kwargs("cpu", strategy="fsdp")), seeded(Tied)
    fabric.launch()
    optimizer = adam(net.parameters())
    plain_loop(net, share(2), optimizer=lambda _: optimizer)
    found["stepped"] = refusal(fabric.setup, net, optimizer)
    return found
