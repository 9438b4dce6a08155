"""An ordinary training script, which knows nothing of torchbay. Its weights are random."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--activation", default="gelu_new")
activation = parser.parse_args().activation

torch.manual_seed(0)
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
config = GPT2Config(**sizes, activation_function=activation, initializer_range=0.2)
model = GPT2LMHeadModel(config).to(device)
assert model.lm_head.weight is model.transformer.wte.weight
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(torch.randint(50, (2000, 8)), 2, pin_memory=True)
for batch in batches:
    tokens = batch.to(device, non_blocking=True)
    model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
