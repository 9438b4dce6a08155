"""The operators that the fallback cannot serve."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchbay.accelerators.sim import KIND
from torchbay.sim import memory
from torchbay.sim.fallback import run_on_host
from torchbay.sim.libraries import ABOVE_AUTOGRAD, KEY, fall_back, implement
from torchbay.sim.state import index_of

aten = torch.ops.aten

# These only describe memory anew, so their results must share the input's device storage.
_METADATA_OPS = (
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)
# A generic kernel would win over the fallback here, and then fail, warn or round unlike the CPU's.
_SHADOWED_OPS = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mse_loss.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
    aten.smooth_l1_loss.default,
)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    memory.host_view(target).copy_(memory.host_view(source))
    return target


def resize(
    tensor: Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None
) -> Tensor:
    resized = torch.empty(size, dtype=tensor.dtype, device=memory.CPU, memory_format=memory_format)
    if tensor.shape == resized.shape and memory_format is None:
        return tensor
    old = memory.host_storage(memory.storage_of(tensor))
    old = old[int(tensor.storage_offset()) * tensor.element_size() :]
    if resized.nbytes <= old.nbytes():
        return tensor.as_strided_(resized.shape, resized.stride())
    resized.untyped_storage()[: old.nbytes()].copy_(old)
    memory.adopt(tensor, resized)
    return tensor


def _to_copy(
    tensor: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **hints: object,
) -> Tensor:
    """It ignores ``non_blocking``, for which torch's own would ask for a pinned allocator."""
    if layout not in (None, torch.strided):
        raise RuntimeError(f"to() cannot change a strided tensor's layout to {layout}")
    device, host = device or tensor.device, memory.host_view(tensor)
    stays, form = device.type == KIND, memory_format or torch.preserve_format
    copied = host.to(memory.CPU if stays else device, dtype, copy=True, memory_format=form)
    return memory.device_view(copied, index_of(device)) if stays else copied


# Any: the options are passed on as they come.
def _allocate(make: Any, /, *layout: Sequence[int], device: torch.device, **options: Any) -> Tensor:
    """Most operators allocate first, so this skips the fallback's work."""
    return memory.device_view(make(*layout, device=memory.CPU, **options), index_of(device))


def _can_share_an_object(first: Tensor, second: Tensor) -> bool:
    """With this, ``Module.to`` keeps each parameter, so that tied weights stay tied as on a GPU."""
    return all(
        each.layout == torch.strided
        and not each.is_quantized
        and type(each).__torch_dispatch__ is Tensor.__torch_dispatch__
        for each in (first, second)
    )


# torch sends accelerators to a fused dropout, whose rounding differs from the CPU's `dropout`.
def _dropout(tensor: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    keep = 1 if train is False else 1 - probability
    noise = torch.empty_like(tensor).bernoulli_(keep)
    return tensor * (noise / keep if keep else noise), noise.bool()


def _dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    noise = mask.to(gradient.dtype)
    return gradient * (noise / (1 / scale) if scale else noise)


def register() -> None:
    fall_back(run_on_host, KEY)
    for op in _METADATA_OPS:
        implement(op, partial(memory.run_on_metadata, op))
    for op in _SHADOWED_OPS:
        implement(op, partial(run_on_host, op))
    implement(aten.empty.memory_format, partial(_allocate, torch.empty))
    # `torch.tensor` allocates with dispatch modes bypassed but still on their stack. torch then
    # looks a Python kernel up by its operator, and asserts if there is only a fallback.
    implement(aten.empty_strided.default, partial(_allocate, torch.empty_strided))
    implement(aten.copy_.default, copy)
    implement(aten._to_copy.default, _to_copy)
    implement(aten.resize_.default, resize)
    implement(aten.native_dropout.default, _dropout)
    implement(aten.native_dropout_backward.default, _dropout_backward)
    implement(aten._has_compatible_shallow_copy_type.default, _can_share_an_object, *ABOVE_AUTOGRAD)
