"""How tensors and arrays are pickled: with their hooks, and with their bytes sent separately."""

from __future__ import annotations

import collections
import contextvars
import functools
import mmap
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import HOOKS, is_devices_subclass, is_sharded, own_attributes
from torchbay.errors import MisconfigurationException
from torchbay.launch.file_maps import FileMap
from torchbay.launch.memory import SpanReader, Spans
from torchbay.launch.refusals import not_sent

#: Any: pickle's own type for what a reducer returns.
Reduced: TypeAlias = tuple[Any, ...]
Array: TypeAlias = "np.ndarray[Any, Any]"


@attrs.frozen
class LoadContext:
    reader: SpanReader
    device: torch.device | None


#: Set while a pickle is read.
load_context: contextvars.ContextVar[LoadContext] = contextvars.ContextVar("load_context")


def reduce_tensor(tensor: Tensor, spans: Spans, is_returning: bool) -> Reduced | None:
    """``None`` leaves the tensor to torch."""
    if is_sharded(tensor):
        raise TypeError("a DTensor holds only one shard; worker.state_dict gives full tensors")
    kind = type(tensor)
    if is_wrapper := is_devices_subclass(tensor):
        kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    is_parameter = kind.__reduce_ex__ is nn.Parameter.__reduce_ex__
    if not (kind is Tensor or is_wrapper or (is_parameter and type(tensor.data) is Tensor)):
        return None
    if _was_freed(tensor):
        raise TypeError("this tensor's memory was freed, as happens to an FSDP weight after use")
    origin = None if tensor.is_cpu or tensor.is_meta else tensor.device
    if is_parameter or origin or tensor.requires_grad or vars(tensor):
        data = tensor.detach().cpu() if origin else tensor.detach()
        autograd = _autograd_state(tensor)
        if not tensor.is_leaf and not is_returning:
            name = f"of shape {tuple(tensor.shape)} with grad_fn {type(tensor.grad_fn).__name__}"
            hook = functools.partial(_refuse_gradient, name)
            autograd["_backward_hooks"] = collections.OrderedDict({-1: hook})
        state, origin = (own_attributes(tensor), autograd), None if is_returning else origin
        return _tensor, (kind, data, tensor.requires_grad, origin), state, None, None, _set_state
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    if not tensor.numel():
        return _empty, (tensor.dtype, tuple(tensor.shape))
    dense = tensor.resolve_conj().resolve_neg()
    shape, strides = tuple(dense.shape), dense.stride()
    items = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = dense.untyped_storage().data_ptr()
    if dense.is_shared():  # type: ignore[no-untyped-call]
        spans.shared.add(storage)
    span = spans.add(dense, dense.data_ptr(), items * dense.itemsize, storage)
    return _dense, (span, dense.dtype, shape, strides)


def reduce_array(array: Array, spans: Spans) -> Reduced | None:
    if not array.nbytes or array.dtype.hasobject or array.dtype.kind == "T":  # These hold pointers.
        return None
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    lead = -sum(each for each in reaches if each < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    spans.file_maps.note(array)
    span = spans.add(
        array, array.ctypes.data - lead, size, id(array if array.base is None else array.base)
    )
    memmap = None
    if isinstance(array, np.memmap) and array.mode:
        memmap = {"filename": array.filename, "offset": array.offset, "mode": array.mode}
    return _array, (
        span,
        lead,
        array.dtype,
        array.shape,
        array.strides,
        array.flags.writeable,
        memmap,
    )


def reduce_mmap(mapped: mmap.mmap, spans: Spans) -> Reduced:
    array = np.frombuffer(mapped, np.uint8)
    found = spans.file_maps.find(array.ctypes.data, len(mapped))
    if found is None or found.address != array.ctypes.data:
        raise TypeError("this mmap has no file with the same contents")
    return FileMap.open, (attrs.evolve(found.file, size=len(mapped)),)


def _was_freed(tensor: Tensor) -> bool:
    """Reading such a tensor on the host would crash the process."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def _refuse_gradient(name: str, gradient: Tensor) -> NoReturn:
    raise MisconfigurationException(
        f"The backward pass reached a tensor {name} that the script computed before the run. Its "
        "autograd graph was not sent to the worker, so its inputs would get no gradient. "
        "Compute it in the forward pass, detach it, or start the script with torchrun."
    )


def _autograd_state(tensor: Tensor) -> dict[str, object]:
    names = ("grad", *HOOKS) if tensor.is_leaf else ()
    return {name: value for name in names if (value := getattr(tensor, name)) is not None}


def _tensor(
    kind: type[Tensor], data: Tensor, requires_grad: bool, origin: torch.device | None
) -> Tensor:
    if origin is not None:
        own = load_context.get().device
        data = data.to(own if own is not None and own.type == origin.type else origin)
    if kind is not Tensor and is_devices_subclass(data):
        return nn.Parameter(data, requires_grad)
    tensor = data if kind is Tensor else data.as_subclass(kind)
    return tensor.requires_grad_(requires_grad)


def _set_state(tensor: Tensor, state: tuple[dict[str, object], dict[str, object]]) -> None:
    attributes, autograd = state
    vars(tensor).update(attributes)
    for name, value in autograd.items():
        setattr(tensor, name, value)


def _empty(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _dense(
    span: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    storage, offset = load_context.get().reader.storage(span, dtype.itemsize)
    return _empty(dtype, (0,)).set_(storage, offset, shape, strides)


def _array(
    span: int,
    lead: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_writeable: bool,
    memmap: dict[str, object] | None,
) -> Array:
    reader = load_context.get().reader
    window = reader.window(span)
    kind: type[Array] = np.ndarray if memmap is None else np.memmap
    array = np.ndarray.__new__(kind, shape, dtype, window.buffer, window.offset + lead, strides)
    if memmap and reader.file(span):
        vars(array).update(memmap, _mmap=window.buffer)  # Slices inherit from `_mmap`.
    elif memmap and memmap["mode"] in ("r+", "w+") and isinstance(window.buffer, mmap.mmap):
        raise not_sent(
            f"The np.memmap of {memmap['filename'] or 'a temporary file'} has no file that the "
            "other ranks can open, so their writes would be lost",
            "Keep the file on disk",
        )
    if not is_writeable:
        array.flags.writeable = False
    return array
