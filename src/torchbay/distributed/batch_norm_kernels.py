"""The local parts of synced batch norm: torch's kernels where a device has them, or plain ops."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    mean: Tensor
    #: Without Bessel's correction.
    variance: Tensor


class GradientSums(NamedTuple):
    #: Of the output's gradient, by channel.
    plain: Tensor
    #: Of that gradient times the input less its mean.
    centred: Tensor


class PortableKernels:
    """Its float32 copies are temporary, unless autograd is recording."""

    def moments(self, batch: Tensor, eps: float) -> Moments:
        values, others = widened(batch), _other_dimensions(batch)
        mean = values.mean(others)
        # A second pass, because a sum of raw squares loses the variance of a large mean.
        return Moments(mean, (values - _by_channel(mean, batch)).square().mean(others))

    def normalize(
        self,
        batch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
    ) -> Tensor:
        scale = invstd if weight is None else invstd * weight
        result = (batch - _by_channel(mean, batch)) * _by_channel(scale, batch)
        return (result if bias is None else result + _by_channel(bias, batch)).to(batch.dtype)

    def gradient_sums(
        self, gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor
    ) -> GradientSums:
        gradient, others = widened(gradient), _other_dimensions(batch)
        centred = gradient * (batch - _by_channel(mean, batch))
        return GradientSums(gradient.sum(others), centred.sum(others))

    def input_gradient(
        self,
        gradient: Tensor,
        batch: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        sums: GradientSums,
        counts: Tensor,
    ) -> Tensor:
        count = counts.sum()
        slope = _by_channel(sums.centred * invstd.square() / count, batch)
        own = gradient - _by_channel(sums.plain / count, batch)
        scale = _by_channel(invstd if weight is None else invstd * weight, batch)
        return ((own - (batch - _by_channel(mean, batch)) * slope) * scale).to(batch.dtype)


class NativeKernels(PortableKernels):
    """Those of ``nn.SyncBatchNorm``. They have no derivatives of their own."""

    def moments(self, batch: Tensor, eps: float) -> Moments:
        mean, invstd = torch.batch_norm_stats(_packed(batch), eps)
        return Moments(mean, (invstd.pow(-2) - eps).clamp(min=0))

    def normalize(
        self,
        batch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
    ) -> Tensor:
        # The kernel does not use eps, which `invstd` holds already.
        return torch.batch_norm_elemt(_packed(batch), weight, bias, mean, invstd, 0.0)

    def gradient_sums(
        self, gradient: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor
    ) -> GradientSums:
        plain, centred, _, _ = torch.batch_norm_backward_reduce(
            _packed(gradient), _packed(batch), mean, invstd, None, True, False, False
        )
        return GradientSums(plain, centred)

    def input_gradient(
        self,
        gradient: Tensor,
        batch: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        sums: GradientSums,
        counts: Tensor,
    ) -> Tensor:
        weight = None if weight is None else weight.to(mean.dtype)
        return torch.batch_norm_backward_elemt(
            _packed(gradient), _packed(batch), mean, invstd, weight, *sums, counts.int()
        )


@functools.cache
def kernels_for(kind: str) -> PortableKernels:
    """torch's own, if the device runs all four."""
    native, batch = NativeKernels(), torch.ones(2, 1, 1, 1, device=kind)
    try:
        mean, spread = native.moments(batch, 1.0)
        native.normalize(batch, None, None, mean, spread)
        sums = native.gradient_sums(batch, batch, mean, spread)
        native.input_gradient(batch, batch, None, mean, spread, sums, torch.ones_like(mean))
    except RuntimeError:
        return PortableKernels()
    return native


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _packed(tensor: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    is_packed = any(tensor.is_contiguous(memory_format=each) for each in formats)
    return tensor if is_packed else tensor.contiguous()


def _other_dimensions(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.ndim)]


def _by_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.ndim - 2))
