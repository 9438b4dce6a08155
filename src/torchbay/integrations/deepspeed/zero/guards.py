"""Stand-ins that refuse what ZeRO would silently get wrong."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from torchbay.distributed.trees import leaves
from torchbay.errors import MisconfigurationException

# What a parameter answers rightly while its values are elsewhere.
_HARMLESS = {
    *("requires_grad", "requires_grad_", "grad", "dtype", "device", "layout", "is_leaf"),
    *("is_meta", "is_cpu", "is_cuda", "is_sparse", "is_floating_point", "is_complex", "__hash__"),
    *("grad_fn", "is_nested", "_backward_hooks", "_post_accumulate_grad_hooks"),
}


# Any, in both classes: torch's hooks for extension are untyped, and pass on whatever they get.
class HiddenGradient(Tensor):
    """What ``parameter.grad`` holds. ZeRO's own is ``None``, or one rank's share."""

    is_zeroed = False
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    @staticmethod
    def of(parameter: Tensor) -> "HiddenGradient":
        hidden: HiddenGradient = Tensor._make_wrapper_subclass(  # noqa: SLF001
            HiddenGradient, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )
        return hidden

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default):
            for each in leaves(args):
                if isinstance(each, cls):
                    each.is_zeroed = True
            return args[0] if isinstance(args[0], Tensor) else None
        raise MisconfigurationException(
            "Under strategy='deepspeed', a parameter's gradient is sharded across the ranks and "
            "cannot be read. To clip it, or to get its norm, call worker.step(optimizer, "
            "max_norm=...). For anything else, use strategy='fsdp'."
        )

    def __repr__(self) -> str:  # type: ignore[override]  # torch's takes a private argument
        return "<a gradient that DeepSpeed holds>"


class PartitionedParameter(nn.Parameter):
    """A parameter at stage 3, which is an empty tensor outside its module's forward pass."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _HARMLESS and any(map(_is_absent, leaves((args, kwargs)))):
            caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if not _is_internal(caller, name):
                raise MisconfigurationException(
                    "Under DeepSpeed(stage=3), a parameter is empty outside the model's forward "
                    f"pass, so {name} would be wrong. Call worker.state_dict(model) on every rank "
                    "to get the full weights, or use stage=2."
                )
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return func(*args, **(kwargs or {}))


def _is_absent(value: object) -> bool:
    status = vars(value).get("ds_status") if isinstance(value, PartitionedParameter) else None
    return status is not None and status.name == "NOT_AVAILABLE"


def _is_internal(caller: str, name: str) -> bool:
    """DeepSpeed, torchbay, autograd and a state dict need no values from the empty tensor."""
    is_state_dict = caller == "torch.nn.modules.module" and name in ("detach", "shape", "copy_")
    return is_state_dict or caller.startswith(("deepspeed.", "torchbay.", "torch.autograd.graph"))
