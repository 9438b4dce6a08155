"""Imported only for what it does to a library."""

import torch

torch.nn.functional.softsign = lambda x: x / 3
