"""A user's DeepSpeed script, on one process or under torchrun."""

import os

import accelerate
import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from tests.integrations.chips import Chip, on_host, rank, refusal, watch
from tests.support.training import Tied, adam, loader, net, seeded, sgd, step
from torchbay.integrations.accelerate import accelerator_kwargs
from torchbay.integrations.deepspeed import set_accelerator

SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICES = [1] if SIZE == 1 else "auto"
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def engine_for(model, factory, stage, **config):
    zero = {"stage": stage} | BUCKETS
    config |= {
        "train_micro_batch_size_per_gpu": 8 // SIZE,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 0},
    }
    optimizer = factory and factory(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def epoch(engine):
    dtype = next(engine.parameters()).dtype
    for x, y in list(loader(32, 8 // SIZE))[rank() :: SIZE]:
        engine.backward(step(engine, (x.to(engine.device, dtype), y.to(engine.device)))["loss"])
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        weights = on_host(engine.module.state_dict())
    return {name: each.float() for name, each in weights.items()}


def trained(stage, optimizer=sgd, **config):
    model = seeded(Tied)
    seen = watch(model.head)
    weights = epoch(engine_for(model, optimizer, stage, **config))
    return {"weights": weights, "tied": model.is_tied, "seen": seen}


def resumed(stage, folder):
    engine = engine_for(net(nn.Dropout(0.5)), adam, stage)
    get_accelerator().manual_seed(rank())
    epoch(engine)
    states = [None] * SIZE
    torch.distributed.all_gather_object(states, get_accelerator().get_rng_state())
    engine.save_checkpoint(folder, client_state={"random": states})
    unbroken, results = epoch(engine), []
    for restore in (True, False):
        engine = engine_for(net(nn.Dropout(0.5)), adam, stage)
        _, saved = engine.load_checkpoint(folder)
        if restore:
            get_accelerator().set_rng_state(saved["random"][rank()])
        results.append(epoch(engine))
    return unbroken, *results


class FusedAdam(torch.optim.Adam):
    """Stands in for DeepSpeed's own, which would be compiled first."""

    __module__ = "deepspeed.ops.adam.fused_adam"


def in_accelerate(chip):
    plugin = accelerate.DeepSpeedPlugin(zero_stage=2, gradient_clipping=0.0)
    plugin.deepspeed_config["zero_optimization"] |= BUCKETS
    kwargs = accelerator_kwargs(chip, DEVICES)
    accelerator, tied = accelerate.Accelerator(**kwargs, deepspeed_plugin=plugin), seeded(Tied)
    seen = watch(tied.head)
    model, _, batches = accelerator.prepare(tied, sgd(tied.parameters()), loader(32, 8 // SIZE))
    for batch in batches:
        accelerator.backward(step(model, batch)["loss"])
    return {"weights": on_host(tied.state_dict()), "tied": tied.is_tied, "seen": seen}


def job(folder):
    chip = Chip(folder)
    found = {"returned": str(set_accelerator(chip, DEVICES)), "stages": [trained(0)]}
    found["calls"] = [tuple(map(str, each)) for each in chip.calls]
    set_accelerator(chip, DEVICES)
    found["stages"] += [trained(stage) for stage in (1, 2, 3)]
    autocast = {"enabled": True, "dtype": "bfloat16"}
    found["bf16"] = [trained(stage, torch_autocast=autocast) for stage in (0, 2, 3)]
    found["bf16"].append(trained(2, bf16={"enabled": True}))
    found["resumed"] = [resumed(stage, folder / f"stage-{stage}") for stage in (0, 2, 3)]
    configured = {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True, "adam_w_mode": False}}
    found["configured"] = epoch(engine_for(seeded(Tied), None, 1, optimizer=configured))
    found["compiled"] = refusal(trained, 0, FusedAdam)
    found["in accelerate"] = in_accelerate(chip)
    found["late"] = refusal(set_accelerator, "cpu")
    return found
