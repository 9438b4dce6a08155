"""Fine-tune a small Hugging Face model to tell which module a line of Python's help comes from.

    python fine_tune.py
    python fine_tune.py --devices 2

Both print the same metrics, up to rounding. The first run downloads 90 MB.
"""

import argparse
import importlib
import inspect
import json

import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from torchbay import Trainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["math", "os", "logging", "inspect"]
BATCH = 16


def labelled_lines() -> list[tuple[str, int]]:
    """The first line of help for each public function, and the number of its module."""
    return [
        (text.splitlines()[0], label)
        for label, module in enumerate(MODULES)
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if not name.startswith("_") and (text := inspect.getdoc(function))
    ]


def step(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    output = model(**batch)
    accuracy = (output.logits.argmax(1) == batch["labels"]).float().mean()
    return {"loss": output.loss, "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", default="1")
    options = parser.parse_args()
    trainer = Trainer(accelerator=options.accelerator, devices=options.devices, max_epochs=3)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Dropout is off only so that runs on different numbers of devices can be compared.
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(MODULES), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    samples = [{**tokenizer(text), "label": label} for text, label in labelled_lines()]
    train, held_out = random_split(samples, [0.8, 0.2])
    batch_size, collate = max(1, BATCH // trainer.world_size), DataCollatorWithPadding(tokenizer)
    history = trainer.fit(
        model,
        DataLoader(train, batch_size, shuffle=True, collate_fn=collate),
        DataLoader(held_out, batch_size, collate_fn=collate),
        step=step,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
    )
    if trainer.rank == 0:
        print(json.dumps(history[-1]))


if __name__ == "__main__":
    main()
