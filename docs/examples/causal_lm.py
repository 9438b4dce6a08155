"""Fine-tune distilgpt2 on Python's own help texts, which come as a stream.

    python causal_lm.py out
    python causal_lm.py out-2 --devices 2
    tensorboard --logdir out/tensorboard

Both runs give the same weights, up to rounding. A run that was stopped resumes when it is started
again. It needs transformers and tensorboard, and the first run downloads 350 MB.
"""

import argparse
import functools
import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from torchbay import Event, KeepCheckpoints, Parameters, TensorBoardLogger, Trainer

MODEL = "distilbert/distilgpt2"
TRAINING, HELD_OUT = ["os", "inspect", "logging"], ["shutil"]
#: The batch size over all devices, and the number of batches in an optimizer step.
ROWS, ACCUMULATE = 4, 2
MAX_LENGTH = 64
#: The label of padding, which cross_entropy leaves out.
IGNORED = -100

Batch = dict[str, Tensor]


class HelpTexts(IterableDataset[str]):
    """Paragraphs of very different lengths. torchbay splits the batches among the ranks."""

    def __init__(self, modules: list[str]) -> None:
        self.modules = modules

    def __iter__(self) -> Iterator[str]:
        for module in map(importlib.import_module, self.modules):
            for name, function in inspect.getmembers(module, inspect.isfunction):
                if not name.startswith("_") and (text := inspect.getdoc(function)):
                    yield from filter(str.strip, text.split("\n\n"))


def collate(tokenizer: AutoTokenizer, texts: list[str]) -> Batch:
    rows = tokenizer(
        texts, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
    )
    targets = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, IGNORED)[:, 1:]
    return {"ids": rows["input_ids"], "mask": rows["attention_mask"], "targets": targets}


def loader(modules: list[str], rows: int) -> DataLoader[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return DataLoader(HelpTexts(modules), rows, collate_fn=functools.partial(collate, tokenizer))


def count_tokens(batch: Batch) -> Tensor:
    """The loss is a mean over tokens, not over rows, so this is the batch's weight."""
    return (batch["targets"] != IGNORED).sum()


def step(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    logits = model(input_ids=batch["ids"], attention_mask=batch["mask"]).logits[:, :-1]
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["targets"].flatten(), reduction="none"
    ).view_as(batch["targets"])
    tokens = (batch["targets"] != IGNORED).sum(1)
    return {"loss": losses.sum() / tokens.sum(), "row_loss": losses.sum(1), "row_tokens": tokens}


def perplexity(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"perplexity": (rows["row_loss"].sum() / rows["row_tokens"].sum()).exp()}


def pretrained() -> nn.Module:
    # Dropout is off only so that runs on different numbers of devices can be compared.
    return AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)


def adamw(parameters: Parameters) -> torch.optim.AdamW:
    """Biases and norm layers get no weight decay."""
    exempt = {each for name, each in parameters.named() if name.endswith("bias") or ".ln_" in name}
    groups = [
        {"params": [each for _, each in parameters.named() if each not in exempt]},
        {"params": [each for _, each in parameters.named() if each in exempt], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-4, eps=1e-6, weight_decay=0.1)


class Variety:
    """The share of distinct tokens in a generated text, which shows a model that repeats itself."""

    def on_validation_end(self, event: Event) -> None:
        start = torch.tensor([[event.model.config.bos_token_id]], device=event.worker.device)
        text = event.model.generate(start, max_new_tokens=8, do_sample=False, pad_token_id=0)
        event.log({"val/variety": len(text.unique()) / text.numel()})


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", default="1")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    best = KeepCheckpoints(options.folder / "best", monitor="val/perplexity")
    trainer = Trainer(
        accelerator=options.accelerator,
        devices=options.devices,
        max_steps=options.steps,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=1.0,
        validate_every=4,
        limit_val_batches=3,
        checkpoint_dir=options.folder,
        callbacks=[Variety(), best, TensorBoardLogger(options.folder / "tensorboard", every=1)],
    )
    rows = max(1, ROWS // trainer.world_size)
    history = trainer.fit(
        pretrained(),
        loader(TRAINING, rows),
        loader(HELD_OUT, rows),
        step=step,
        batch_weight=count_tokens,
        compute_metrics=perplexity,
        optimizer=adamw,
        scheduler=lambda optimizer: get_linear_schedule_with_warmup(
            optimizer, 2, trainer.total_steps
        ),
        resume=True,
    )
    if trainer.rank == 0:
        print(json.dumps({**history[-1], "best": str(best.best_path)}))


if __name__ == "__main__":
    main()
