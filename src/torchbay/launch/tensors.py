"""How tensors and arrays are pickled: with their hooks, and with their bytes sent separately."""

from __future__ import annotations

import collections
import contextvars
import functools
import mmap
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import HOOKS, is_devices_subclass, is_sharded, own_attributes
from torchbay.errors import MisconfigurationException
from torchbay.launch.file_maps import FileMap
from torchbay.launch.memory import Span, Spans
from torchbay.launch.refusals import not_sent

#: Any: pickle's own type for what a reducer returns.
Reduced: TypeAlias = tuple[Any, ...]
Array: TypeAlias = "np.ndarray[Any, Any]"

#: While a pickle is read: its spans, and the device for the tensors that were on one of its kind.
reading = contextvars.ContextVar[tuple[Mapping[int, Span], torch.device | None]]("reading")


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
        return functools.partial(torch.empty, dtype=tensor.dtype, device="cpu"), (tensor.shape,)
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
    memmap = {}
    if isinstance(array, np.memmap) and array.mode:
        memmap = {"filename": array.filename, "offset": array.offset, "mode": array.mode}
    form = array.shape, array.dtype, array.strides
    return _array, (span, lead, form, array.flags.writeable, memmap)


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
        own = reading.get()[1]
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


def _dense(
    number: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    span = reading.get()[0][number]
    offset, lead = divmod(span.offset, dtype.itemsize)
    # It may overlap bytes that start between two of its items.
    whole = torch.from_numpy(span.tensor.numpy()[lead:]) if lead else span.tensor
    return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), offset, shape, strides)


def _array(
    number: int, lead: int, form: Reduced, is_writeable: bool, memmap: dict[str, object]
) -> Array:
    span, (shape, dtype, strides) = reading.get()[0][number], form
    kind: type[Array] = np.memmap if memmap else np.ndarray
    block = span.block
    buffer, start = (span.tensor.numpy().data, 0) if block.is_copied else (span.source, block.start)
    array = np.ndarray.__new__(kind, shape, dtype, buffer, start + span.offset + lead, strides)
    if memmap and block.file:
        vars(array).update(memmap, _mmap=buffer)  # Slices inherit from `_mmap`.
    elif memmap.get("mode") in ("r+", "w+") and isinstance(span.source, mmap.mmap):
        raise not_sent(
            f"The np.memmap of {memmap['filename'] or 'a temporary file'} has no file that the "
            "other ranks can open, so their writes would be lost",
            "Keep the file on disk",
        )
    if not is_writeable:
        array.flags.writeable = False
    return array
