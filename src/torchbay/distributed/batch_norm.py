"""Batch normalization over all ranks, with no layer replaced.

It is made of plain operators, which every device has, and autograd carries the gradients of the
statistics between the ranks. It keeps only its input for the backward pass.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torchbay.distributed.autograd import sum_over_ranks
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group
from torchbay.errors import MisconfigurationException

_CALLS_BETWEEN_READS = 4096


# Any, throughout: torch leaves a mode's arguments and a function's context untyped.
class SyncedBatchNorm(TorchFunctionMode):
    """Redirects the layers' call of ``batch_norm``, so that subclasses keep their own forward."""

    def __init__(self, group: Group, fillers: Fillers, cleanups: contextlib.ExitStack) -> None:
        self._group, self._fillers, self._cleanups = group, fillers, cleanups
        self._numbers: dict[nn.Module, int] = {}
        #: The numbers of the layers whose forward pass is under way.
        self._active: list[int] = []
        self._calls = 0
        self._has_mixed_layers: Tensor | bool = False
        cleanups.push(lambda kind, *_: None if kind else self._require_same_layers())

    def add(self, model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm) and layer not in self._numbers:
                self._numbers[layer] = len(self._numbers)
                # Functions, not methods: a deep copy of the model must not copy this object.
                entering = layer.register_forward_pre_hook(lambda each, _: self._enter(each))
                leaving = layer.register_forward_hook(
                    lambda each, *_: self._leave(each), always_call=True
                )
                self._cleanups.enter_context(entering)
                self._cleanups.enter_context(leaving)

    def _enter(self, layer: nn.Module) -> None:
        if layer in self._numbers:  # A copy of a layer has its hooks, but is not prepared.
            self._active.append(self._numbers[layer])
            self.__enter__()  # type: ignore[no-untyped-call]

    def _leave(self, layer: nn.Module) -> None:
        if self._active and self._active[-1] == self._numbers.get(layer):
            self._active.pop()
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **kwargs or {})

    def _batch_norm(
        self, batch: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **given: Any
    ) -> Any:
        # The two parts of its gradient meet in this copy. In 16 bits the smaller would be lost.
        wide = batch.to(torch.promote_types(batch.dtype, torch.float32))
        mean, variance, count = self._statistics(wide, batch)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                momentum = given["momentum"] * count.clamp(max=1)  # No values, no change.
                running_mean.add_((mean - running_mean) * momentum)
                running_var.add_((unbiased - running_var) * momentum)
        scale = torch.rsqrt(variance + given["eps"])
        scale = scale if given["weight"] is None else scale * given["weight"]
        shift = torch.zeros_like(mean) if given["bias"] is None else given["bias"]
        return _Normalize.apply(wide, batch, mean, scale, shift)  # type: ignore[no-untyped-call]

    def _statistics(self, wide: Tensor, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, variance and number of all ranks' values. A filler's count for nothing."""
        group, layer, is_filler = self._group, self._active[-1], self._fillers.is_in_use()
        if is_filler:  # It stays in the graph, as on the other ranks.
            wide, batch = wide[:0], batch[:0]
        own = _Moments.apply(wide, batch)  # type: ignore[no-untyped-call]
        notes = [own[0].new_full((1,), each) for each in (_count(batch), layer)]
        padding = 0, 0, group.rank, group.size - 1 - group.rank
        table = sum_over_ranks(nn.functional.pad(torch.cat([*own, *notes])[None], padding), group)
        if is_filler:  # Its gradients may be NaN, so they are masked and not multiplied by 0.
            table = table.where(torch.zeros_like(table, dtype=torch.bool), table.detach())
        self._calls += 1
        self._has_mixed_layers = (table[:, -1] != layer).any() | self._has_mixed_layers
        if batch.is_cpu or self._calls % _CALLS_BETWEEN_READS == 0:  # A read stalls a device.
            self._require_same_layers()
        (means, variances), counts = table[:, :-2].chunk(2, 1), table[:, -2:-1].detach()
        shares = counts / counts.sum().clamp(min=1)
        mean = (means * shares).sum(0)
        return mean, ((variances + (means - mean).square()) * shares).sum(0), counts.sum()

    def _require_same_layers(self) -> None:
        has_mixed, self._has_mixed_layers = self._has_mixed_layers, False
        if has_mixed:
            raise MisconfigurationException(
                "With sync_batchnorm, the ranks ran different batch norm layers at the same time, "
                "and mixed up their statistics. Run the same layers on every rank, or pass "
                "sync_batchnorm=False."
            )


# Autograd would keep float32 copies for these two, which keep `batch` in the place of `wide`. Their
# own backward passes are differentiable, as a gradient penalty needs.
class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        ctx.count = max(_count(batch), 1)
        mean = _summed(wide) / ctx.count
        ctx.save_for_backward(batch, mean)
        # A second pass, because a sum of raw squares loses the variance of a large mean.
        return mean, _summed((wide - _spread(mean, batch)).square_()) / ctx.count

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        batch, mean = ctx.saved_tensors
        slope, centred = _spread(2 * of_variance / ctx.count, batch), batch - _spread(mean, batch)
        return torch.addcmul(_spread(of_mean / ctx.count, batch), slope, centred), None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, wide: Tensor, batch: Tensor, mean: Tensor, scale: Tensor, shift: Tensor
    ) -> Tensor:
        ctx.save_for_backward(batch, mean, scale)
        centred = wide - _spread(mean, batch)
        return centred.mul_(_spread(scale, batch)).add_(_spread(shift, batch)).to(batch.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, mean, scale = ctx.saved_tensors
        of_shift, of_scale = _summed(gradient), _summed(gradient * (batch - _spread(mean, batch)))
        return gradient * _spread(scale, batch), None, -of_shift * scale, of_scale, of_shift


def _count(batch: Tensor) -> int:
    return batch.numel() // batch.shape[1]


def _summed(batch: Tensor) -> Tensor:
    """By channel, and in float32 at least."""
    dtype = torch.promote_types(batch.dtype, torch.float32)
    return batch.sum([0, *range(2, batch.ndim)], dtype=dtype)


def _spread(by_channel: Tensor, batch: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (batch.ndim - 2))
