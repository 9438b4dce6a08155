"""A user's Transformers script, on one process or under torchrun."""

import dataclasses
import os

import torch
from accelerate.state import AcceleratorState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from tests.integrations.chips import Chip, on_host, rank, refusal, watch
from tests.support.training import seeded
from torchbay.integrations.transformers import BackendCallback, training_kwargs

SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICES = [1] if SIZE == 1 else "auto"
TOKENS = seeded(lambda: torch.randint(32, (24, 8)))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2(dropout=0.0):
    shape = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    drops = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    config = GPT2Config(**shape, **drops, bos_token_id=0, eos_token_id=0)
    return seeded(lambda: GPT2LMHeadModel(config))


def arguments(folder, **options):
    usual = {
        "per_device_train_batch_size": 4 // SIZE,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        # The gradient of an attention key's bias is rounding noise, which Adam would magnify.
        "adam_epsilon": 1e-6,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return TrainingArguments(str(folder), **usual | options)


def trained(args, model, callbacks, resume=None):
    seen = watch(model.lm_head)
    trainer = Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:5], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    is_tied = model.lm_head.weight is model.transformer.wte.weight
    return {"weights": on_host(model.state_dict()), "tied": is_tied, "seen": seen}


def on_chip(chip, folder, model, precision="32-true", resume=None, before=(), **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    args = arguments(folder, **training_kwargs(chip, DEVICES, precision=precision), **options)
    return trained(args, model, [*before, BackendCallback()], resume)


class Noisy(TrainerCallback):
    """Gives each rank other masks, and draws on the device in each evaluation."""

    def on_step_end(self, args, *_, **__):
        torch.rand(1 + rank(), device=args.device)

    on_prediction_step = on_step_end


def resumed(chip, folder):
    def run(into, resume=None, **options):
        options |= {"eval_strategy": "steps", "eval_steps": 3, "before": [Noisy()]}
        return on_chip(chip, folder / into, gpt2(0.3), resume=resume, **options)["weights"]

    found = {"unbroken": run("all", save_strategy="steps", save_steps=1)}
    # The second comes at the end of an epoch, and after an evaluation.
    found["resumed"] = [run("on", folder / f"all/checkpoint-{step}") for step in (2, 3)]
    found["other seed"] = run("on", seed=7, data_seed=42)
    return found


def mistakes(chip, folder):
    found = {}
    args = arguments(folder, **training_kwargs(chip, DEVICES))
    trainer = Trainer(gpt2(), args, train_dataset=DATA, callbacks=[BackendCallback()])
    found["evaluated"] = trainer.evaluate(DATA[:5])["eval_loss"]
    if SIZE > 1:
        second = dataclasses.replace(args, max_steps=1)
        found["replaced"] = refusal(Trainer, gpt2(), second, callbacks=[BackendCallback()])
        found["no callback, replaced"] = refusal(trained, second, gpt2(), [])
        found["late"] = refusal(training_kwargs, chip)
    return found


def job(folder):
    found = {"too early": refusal(BackendCallback)}
    if SIZE == 1:
        found["cpu"] = trained(arguments(folder, use_cpu=True), gpt2(), [])["weights"]
        found["late"] = refusal(training_kwargs, Chip())
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(folder, **training_kwargs("cpu", precision="bf16"), max_steps=1)
        found["host"] = trained(args, gpt2(), [])
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(folder, **training_kwargs(Chip(), DEVICES))
        found["no callback"] = refusal(trained, args, gpt2(), [])
    chip = Chip(folder)
    found["32-true"] = on_chip(chip, folder, gpt2())
    found["calls"] = [tuple(map(str, each)) for each in chip.calls]
    found |= {name: on_chip(chip, folder, gpt2(), name) for name in ("bf16-mixed", "16-mixed")}
    return found | resumed(chip, folder) | mistakes(chip, folder)
