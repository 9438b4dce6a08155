"""The Trainer's way to clear gradients."""

import functools

import pytest
import torch
from torch.optim import SGD, Optimizer

from torchbay.engine.optimizers import zero_grad


@pytest.mark.parametrize("owner", [None, "instance", SGD, Optimizer])
def test_gradients_are_cleared_by_a_replaced_zero_grad_if_there_is_one(owner, monkeypatch):
    parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizer, original = SGD([{"params": [each]} for each in parameters]), Optimizer.zero_grad
    sum(parameters).backward()

    @functools.wraps(original)
    def keeping_zeros(*_):
        original(optimizer, set_to_none=False)

    if owner:
        monkeypatch.setattr(optimizer if owner == "instance" else owner, "zero_grad", keeping_zeros)
    zero_grad(optimizer)
    assert [each.grad for each in parameters] == [0 if owner else None] * 2
