"""Synced batch norm's arithmetic, against torch's own batch norm."""

import pytest
import torch
from torch.nn import functional

from torchbay.distributed import batch_norm as synced
from torchbay.distributed.batch_norm_kernels import NativeKernels, PortableKernels, kernels_for
from torchbay.distributed.groups import SingleProcessGroup


def wide(values):
    return values.view(-1, 1, 1)


def stats(x, eps):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    result = (x - wide(mean)) * wide(invstd)
    return result if weight is None else result * wide(weight) + wide(bias)


def backward_reduce(dy, x, mean, invstd, weight, input_g, weight_g, bias_g):
    assert input_g
    return dy.sum((0, 2, 3)), (dy * (x - wide(mean))).sum((0, 2, 3)), None, None


def backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    assert count.dtype == torch.int32
    total, scale = count.sum(), invstd if weight is None else invstd * weight
    projected = (x - wide(mean)) * wide(invstd**2 * sum_dy_xmu / total)
    return (dy - wide(sum_dy / total) - projected) * wide(scale)


@pytest.fixture(params=[PortableKernels, NativeKernels])
def kernels(request, monkeypatch):
    """The CPU lacks torch's four kernels, so doubles stand in behind their real schemas."""
    monkeypatch.setattr(synced, "kernels_for", lambda kind: request.param())
    with torch.library._scoped_library("aten", "IMPL") as library:
        for double in (stats, elemt, backward_reduce, backward_elemt):
            library.impl(f"batch_norm_{double.__name__}", double, "CPU")
        assert type(kernels_for.__wrapped__("cpu")) is NativeKernels
        yield


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_results_gradients_and_running_statistics(kernels, is_affine, offset):
    def run(function):
        torch.manual_seed(0)
        batch = (torch.randn(5, 4, 2, 3).double() + offset).transpose(1, 3).requires_grad_()
        weight, bias = (torch.randn(3).double().requires_grad_() for _ in range(2))
        affine = (
            {"weight": weight, "bias": bias} if is_affine else dict.fromkeys(["weight", "bias"])
        )
        running = torch.zeros(3).double(), torch.ones(3).double()
        result = function(batch, *running, **affine, momentum=0.1, eps=1e-3)
        result.backward(torch.randn(result.shape).double())
        return result, running, batch.grad, weight.grad, bias.grad

    statistics = synced.SharedStatistics(SingleProcessGroup())
    torch.testing.assert_close(
        run(lambda *args, **options: synced.batch_norm(statistics, 0, False, *args, **options)),
        run(lambda *args, **options: functional.batch_norm(*args, training=True, **options)),
    )


def test_the_cpu_gets_the_portable_kernels():
    assert type(kernels_for.__wrapped__("cpu")) is PortableKernels
