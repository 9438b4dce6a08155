"""Batch normalization over all ranks, on any device. torch's own refuses most of them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torchbay.distributed.groups import Group


@contextlib.contextmanager
def synced_batchnorm(
    model: nn.Module, group: Group, is_filler: Callable[[], bool]
) -> Iterator[None]:
    """Redirect the layers' call of ``batch_norm``, so that subclasses keep their own forward."""
    mode = _Redirection(group, is_filler)
    active: list[contextlib.ExitStack] = []

    def enter(*_: object) -> None:
        active.append(contextlib.ExitStack())
        active[-1].enter_context(mode)

    def leave(*_: object) -> None:
        if active:
            active.pop().close()

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


# Any, in both classes: torch's hooks for extension are untyped, and pass on whatever they get.
class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.reduce(tensor.clone(), "sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.reduce(gradient.contiguous().clone(), "sum"), None


class _Redirection(TorchFunctionMode):
    def __init__(self, group: Group, is_filler: Callable[[], bool]) -> None:
        self._group, self._is_filler = group, is_filler

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **kwargs)

    def _batch_norm(
        self,
        batch: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        others, by_channel = [0, *range(2, batch.ndim)], (-1, *[1] * (batch.ndim - 2))
        share = 0.0 if self._is_filler() else 1.0
        own_count = values.new_full((1,), batch.numel() // batch.shape[1])
        sums = self._sum(torch.cat([values.sum(others), own_count]) * share)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        # A second pass, because a sum of raw squares loses the variance of a large mean.
        centred = values - mean.view(by_channel)
        variance = self._sum(centred.square().sum(others) * share) / count

        if running_mean is not None and running_var is not None:
            unbiased = variance.detach() * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        result = centred * torch.rsqrt(variance + eps).view(by_channel)
        if weight is not None:
            result = result * weight.view(by_channel)
        if bias is not None:
            result = result + bias.view(by_channel)
        return result.to(batch.dtype)

    def _sum(self, tensor: Tensor) -> Tensor:
        total: Tensor = _SumOverRanks.apply(tensor, self._group)  # type: ignore[no-untyped-call]
        return total
