"""A user's Accelerate script, on one process or under torchrun."""

import os
from unittest import mock

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import set_seed
from torch import nn

from tests.integrations.chips import Chip, on_host, refusal, watch
from tests.support.backends import Host
from tests.support.training import Tied, adam, loader, net, seeded, sgd, step
from torchbay.integrations.accelerate import accelerator_kwargs

SIZE = int(os.environ.get("WORLD_SIZE", 1))
# On one process, not the device that a framework would take by itself.
DEVICES = [1] if SIZE == 1 else "auto"


def restart():
    AcceleratorState._reset_state(reset_partial_state=True)


def prepared(chip, model, optimizer, precision="32-true", **options):
    restart()
    kwargs = accelerator_kwargs(chip, DEVICES, precision=precision)
    accelerator = Accelerator(**kwargs, **options)
    batches = loader(32, 8 // SIZE)
    return accelerator, *accelerator.prepare(model, optimizer(model.parameters()), batches)


def epoch(accelerator, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(step(model, batch)["loss"])
        optimizer.step()
    return on_host(accelerator.unwrap_model(model).state_dict())


def trained(chip, precision):
    model = seeded(Tied)
    seen = watch(model.head)
    run = prepared(chip, model, sgd, precision)
    return {"weights": epoch(*run), "tied": model.is_tied, "seen": seen}


def resumed(chip, folder):
    set_seed(3)
    run = prepared(chip, net(nn.Dropout(0.5)), adam)
    set_seed(3, device_specific=True)
    epoch(*run)
    run[0].save_state(folder / "state")
    run[0].wait_for_everyone()
    unbroken, results = epoch(*run), []
    for reseed in (False, True):
        run = prepared(chip, net(nn.Dropout(0.5)), adam)
        run[0].load_state(folder / "state")
        if reseed:
            torch.sim.manual_seed_all(0)
        results.append(epoch(*run))
    return unbroken, *results


class OwnGenerator(Host):
    state = torch.tensor([7])

    def get_rng_state(self, device):
        return self.state

    def set_rng_state(self, state, device):
        self.state = state


class HookedChip(OwnGenerator, Chip):
    get_parallel_devices = Chip.get_parallel_devices


def alone(chip, folder):
    found = {"two devices": refusal(accelerator_kwargs, chip, 2)}
    found["late"] = refusal(accelerator_kwargs, chip, [0])
    restart()
    found["fp16 on the CPU"] = refusal(accelerator_kwargs, "cpu", precision=16)
    found["unreachable generator"] = refusal(accelerator_kwargs, OwnGenerator())
    found["cpu"] = str(Accelerator(**accelerator_kwargs("cpu")).device)
    restart()
    found["by name"] = str(Accelerator(**accelerator_kwargs("sim")).device)

    restart()
    with mock.patch.dict(os.environ):
        Accelerator(**accelerator_kwargs("sim"), deepspeed_plugin=DeepSpeedPlugin(zero_stage=1))
        found["deepspeed"] = refusal(sgd(net().parameters()).step)

    restart()
    hooked = HookedChip()
    with mock.patch.dict(vars(torch.sim)):
        del torch.sim.get_rng_state, torch.sim.set_rng_state
        accelerator = Accelerator(**accelerator_kwargs(hooked))
        accelerator.save_state(folder / "hooked")
        hooked.state = None
        accelerator.load_state(folder / "hooked")

        restart()
        accelerator = Accelerator(**accelerator_kwargs(Chip()))
        accelerator.save_state(folder / "seeded")
        found["draws"] = [torch.rand(4, device=accelerator.device).tolist()]
        accelerator.load_state(folder / "seeded")
        found["draws"].append(torch.rand(4, device=accelerator.device).tolist())
    return found | {"hooked state": hooked.state}


def in_a_job(chip):
    accelerator, _, _, _ = prepared(chip, net(), sgd)
    odd = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(7), batch_size=2))
    found = {"gathered": torch.cat([accelerator.gather_for_metrics(x) for x in odd]).tolist()}
    found["one device"] = refusal(accelerator_kwargs, chip, 1)
    with mock.patch.dict(os.environ):
        run = prepared(chip, net(), sgd, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        found["fsdp"] = refusal(epoch, *run)
    restart()
    PartialState()
    found["late"] = refusal(accelerator_kwargs, chip)
    run = prepared(chip, net(), sgd)
    run[0].end_training()
    return found


def job(folder):
    chip = Chip(folder)
    found = {name: trained(chip, name) for name in ("32-true", "bf16-mixed", "16-mixed")}
    found["calls"] = [tuple(map(str, each)) for each in chip.calls]
    found["resumed"] = resumed(chip, folder)
    return found | (alone(chip, folder) if SIZE == 1 else in_a_job(chip))
