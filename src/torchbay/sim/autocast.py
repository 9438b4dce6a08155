"""`torch.autocast("sim")`, with the CPU's choices for the common layers and losses."""

from functools import partial

import torch

from torchbay.accelerators.sim import KIND
from torchbay.sim.libraries import Operator, fall_back, implement

_LOW_PRECISION_OPS = (
    "addbmm",
    "addmm",
    "baddbmm",
    "bmm",
    "conv1d",
    "conv1d.padding",
    "conv2d",
    "conv2d.padding",
    "conv3d",
    "conv3d.padding",
    "conv_transpose1d",
    "conv_transpose2d.input",
    "conv_transpose3d.input",
    "linear",
    "matmul",
    "mm",
    "prelu",
    "scaled_dot_product_attention",
)
_FULL_PRECISION_OPS = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "nll_loss",
    "nll_loss2d",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
)

_KEY = "AutocastPrivateUse1"
_KEYS = torch.DispatchKeySet(getattr(torch.DispatchKey, _KEY))


def _cast(value: object, dtype: torch.dtype) -> object:
    if not isinstance(value, torch.Tensor) or value.device.type != KIND:
        return value
    return value.to(dtype) if value.is_floating_point() and value.dtype != torch.float64 else value


def _run_as(dtype: torch.dtype | None, op: Operator, /, *args: object, **kwargs: object) -> object:
    dtype = dtype or torch.get_autocast_dtype(KIND)
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return op(
            *(_cast(value, dtype) for value in args),
            **{name: _cast(value, dtype) for name, value in kwargs.items()},
        )


def _operator(name: str) -> Operator:
    packet, _, overload = name.partition(".")
    op: Operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def register() -> None:
    fall_back(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_LOW_PRECISION_OPS, None), (_FULL_PRECISION_OPS, torch.float32)):
        for op in map(_operator, names):
            implement(op, partial(_run_as, dtype, op), _KEY)
