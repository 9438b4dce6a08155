"""Synced batch norm's arithmetic, against torch's own batch norm."""

import contextlib

import pytest
import torch
from torch import nn

from torchbay.distributed.batch_norm import SyncedBatchNorm
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import SingleProcessGroup


def observed(*, is_synced, dtype=torch.float64, offset=0, **options):
    """The result, the running statistics, and the gradients of the first and second order."""
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(3, eps=1e-3, dtype=torch.promote_types(dtype, torch.float32), **options)
    batch = (torch.randn(5, 4, 2, 3) + offset).to(dtype).transpose(1, 3).requires_grad_()
    inputs = [batch, *map(nn.init.normal_, layer.parameters())]
    with contextlib.ExitStack() as cleanups:
        if is_synced:
            SyncedBatchNorm(SingleProcessGroup(), Fillers(), cleanups).add(layer)
        result = layer(batch)
    assert ("_Normalize" in result.grad_fn.name()) == is_synced
    first = torch.autograd.grad(result, inputs, torch.randn(result.shape), create_graph=True)
    second = torch.autograd.grad(first[0].square().sum(), inputs[:2])
    return result, layer.state_dict(), first, second


@pytest.mark.parametrize(
    "options",
    [{}, {"offset": 1e4}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}],
)
def test_results_gradients_and_running_statistics(options):
    found, wanted = (observed(is_synced=each, **options) for each in (True, False))
    torch.testing.assert_close(found, wanted)


def test_no_values_on_any_rank_leave_the_running_statistics_alone():
    layer = nn.BatchNorm1d(3)
    with contextlib.ExitStack() as cleanups:
        SyncedBatchNorm(SingleProcessGroup(), Fillers(), cleanups).add(layer)
        layer(torch.ones(0, 3))
    assert layer.running_var.tolist() == [1, 1, 1]


def test_a_narrow_batch_keeps_its_type_and_gets_float32_statistics():
    found, wanted = (observed(is_synced=each, dtype=torch.bfloat16) for each in (True, False))
    torch.testing.assert_close(found[:2], wanted[:2])
    torch.testing.assert_close(found[2], wanted[2], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_narrow_batch_is_rounded_once_in_the_backward_pass(dtype):
    """A shift changes nothing, so the gradients add up to 0, through a very small term in each."""
    torch.manual_seed(0)
    layer, batch = nn.BatchNorm1d(8), torch.randn(200_000, 8).to(dtype).requires_grad_()
    nn.init.uniform_(layer.weight, 0.5, 1.5)
    kept = []
    with contextlib.ExitStack() as cleanups:
        SyncedBatchNorm(SingleProcessGroup(), Fillers(), cleanups).add(layer)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            result = layer(batch)
    assert {each.data_ptr() for each in kept if each.shape == batch.shape} == {batch.data_ptr()}
    result.backward(torch.randn_like(result))
    assert batch.grad.double().sum(0).abs().max() < 2 * len(batch) ** 0.5 * torch.finfo(dtype).eps
