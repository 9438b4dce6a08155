"""The simulated device, with three kernels of its own. Each has a mistake for the kit to find."""

import torch
from torch.nn import functional

import torchbay.sim  # noqa: F401 - the import gives torch the device


def gelu(x, *, approximate="none"):
    return functional.gelu(x.cpu(), approximate="tanh").to(x.device)


def silu(x):
    raise NotImplementedError("silu is not written yet")


def cumsum(x, dim, *, dtype=None):
    if x.numel() == 0:
        raise RuntimeError("a launch needs at least one block")
    return x.cpu().cumsum(dim, dtype=dtype).to(x.device)


library = torch.library.Library("aten", "IMPL")
for kernel in (gelu, silu, cumsum):
    library.impl(kernel.__name__, kernel, "PrivateUse1")
