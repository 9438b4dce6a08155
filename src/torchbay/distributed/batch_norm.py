"""Batch normalization with statistics that span all ranks. It keeps only its input for backward."""

from typing import Any

import torch
from torch import Tensor

from torchbay.distributed.autograd import sum_over_ranks
from torchbay.distributed.batch_norm_kernels import (
    GradientSums,
    Moments,
    PortableKernels,
    kernels_for,
    widened,
)
from torchbay.distributed.groups import Group
from torchbay.errors import MisconfigurationException

_CALLS_BETWEEN_READS = 4096


class SharedStatistics:
    """Joins the ranks' statistics, and notices ranks that are in different layers."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._calls = 0
        self._mismatch: Tensor | None = None

    def join(self, own: Moments, count: int, layer: int) -> tuple[Moments, Tensor]:
        """The moments of all ranks' values, and each rank's count of them."""
        row = torch.cat([*own, own.mean.new_full((1,), count), own.mean.new_full((1,), layer)])
        above, below = self.group.rank, self.group.size - 1 - self.group.rank
        table = sum_over_ranks(torch.nn.functional.pad(row[None], (0, 0, above, below)), self.group)
        means, variances = table[:, :-2].chunk(2, 1)
        counts = table[:, -2].detach()
        self._note((table[:, -1] != layer).any())
        shares = (counts / counts.sum().clamp(min=1))[:, None]
        mean = (means * shares).sum(0)
        return Moments(mean, ((variances + (means - mean).square()) * shares).sum(0)), counts

    def check(self) -> None:
        mismatch, self._mismatch = self._mismatch, None
        if mismatch is not None and mismatch:
            raise MisconfigurationException(
                "With sync_batchnorm, the ranks ran different batch norm layers at the same time, "
                "and mixed up their statistics. Run the same layers on every rank, or pass "
                "sync_batchnorm=False."
            )

    def _note(self, mismatch: Tensor) -> None:
        self._mismatch = mismatch if self._mismatch is None else self._mismatch | mismatch
        self._calls += 1
        if mismatch.is_cpu or self._calls % _CALLS_BETWEEN_READS == 0:  # A read stalls a device.
            self.check()


def batch_norm(
    statistics: SharedStatistics,
    layer: int,
    is_filler: bool,
    batch: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """As ``F.batch_norm`` in training. The batch of a filler counts for nothing."""
    count = 0 if is_filler else batch.numel() // batch.shape[1]
    with torch.no_grad():
        own = _own_moments(kernels_for(batch.device.type), batch, count, eps)
        moments, counts = statistics.join(own, count, layer)
        if running_mean is not None and running_var is not None:
            total = counts.sum()
            unbiased = moments.variance * total / (total - 1).clamp(min=1)
            running_mean.lerp_(moments.mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    result: Tensor = _Normalize.apply(  # type: ignore[no-untyped-call]
        batch, weight, bias, moments, counts, statistics, layer, count, eps
    )
    return result


def _own_moments(kernels: PortableKernels, batch: Tensor, count: int, eps: float) -> Moments:
    if count:
        return kernels.moments(batch, eps)
    zeros = widened(batch[:0]).sum([0, *range(2, batch.ndim)])  # Still part of the graph.
    return Moments(zeros, zeros)


# Any: torch leaves a function's context untyped.
class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        batch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: Moments,
        counts: Tensor,
        statistics: SharedStatistics,
        layer: int,
        count: int,
        eps: float,
    ) -> Tensor:
        invstd = torch.rsqrt(moments.variance + eps)
        ctx.save_for_backward(batch, weight, moments.mean, invstd, counts)
        ctx.statistics, ctx.layer, ctx.count, ctx.eps = statistics, layer, count, eps
        kernels = kernels_for(batch.device.type) if batch.numel() else PortableKernels()
        return kernels.normalize(batch, weight, bias, moments.mean, invstd)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight, mean, invstd, counts = ctx.saved_tensors
        kernels = kernels_for(batch.device.type) if ctx.count else PortableKernels()
        if torch.is_grad_enabled():  # A gradient penalty differentiates the statistics as well.
            kernels = PortableKernels()
            own_moments = _own_moments(kernels, batch, ctx.count, ctx.eps)
            (mean, variance), _ = ctx.statistics.join(own_moments, ctx.count, ctx.layer)
            invstd = torch.rsqrt(variance + ctx.eps)
        counted = slice(None if ctx.count else 0)
        own = kernels.gradient_sums(gradient[counted], batch[counted], mean, invstd)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        for_input = None
        if needs_input:
            sums = GradientSums(*sum_over_ranks(torch.stack(own), ctx.statistics.group))
            for_input = kernels.input_gradient(gradient, batch, weight, mean, invstd, sums, counts)
            for_input = for_input if ctx.count else for_input * 0
        for_weight = own.centred * invstd if needs_weight else None
        return for_input, for_weight, own.plain if needs_bias else None, *[None] * 6
