"""Any operator on the device: the CPU's kernel, behind a GPU's rules about placement."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from torchbay.accelerators.sim import KIND
from torchbay.sim import memory, module
from torchbay.sim.libraries import Operator
from torchbay.sim.state import index_of


@attrs.frozen
class _Signature:
    """What each call needs of an operator's schema, which is slow to read."""

    names: tuple[str, ...]
    written: tuple[str, ...]
    #: The 3 of ``tensor % 3`` reaches Python as a number, but these parameters want a tensor back.
    refuse_numbers: tuple[str, ...]
    #: A GPU takes the indices of ``tensor[indices]`` from the host too.
    host_indices: str | None


@functools.cache
def _signature(op: Operator) -> _Signature:
    parameters = op._schema.arguments
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    tensors = [each.name for each in parameters if isinstance(each.type, torch.TensorType)]
    return _Signature(
        names=tuple(each.name for each in parameters),
        written=tuple(each.name for each in parameters if each.is_write),
        refuse_numbers=() if takes_numbers else tuple(tensors),
        host_indices="indices" if "index" in op.overloadpacket.__name__ else None,
    )


# Any: each operator has types of its own.
def run_on_host(op: Operator, /, *args: object, **kwargs: object) -> Any:
    signature = _signature(op)
    arguments: dict[str, Any] = dict(zip(signature.names, args, strict=False), **kwargs)
    index = _common_index(op, signature, arguments)
    hosted = _host_arguments(signature, arguments, index)
    written = [
        (tensor, host, host.shape, host.stride())
        for name in signature.written
        for tensor, host in zip(
            _tensors(arguments.get(name)), _tensors(hosted.get(name)), strict=True
        )
    ]
    with torch._C._DisableAutocast():  # The CPU's autocast must not reach into the device.
        result = op(**hosted)

    originals = {}
    for tensor, host, shape, stride in written:
        originals[id(host)] = tensor
        if host.shape == shape and host.stride() == stride:
            continue
        if tensor.numel() == 0:
            memory.adopt(tensor, host)
        else:
            restride = torch.ops.aten.as_strided_.default
            memory.run_on_metadata(restride, tensor, host.shape, host.stride())

    def label(host: Tensor) -> Tensor:
        return originals[id(host)] if id(host) in originals else memory.device_view(host, index)

    return _map_tensors(label, result)


def _common_index(op: Operator, signature: _Signature, arguments: Mapping[str, Any]) -> int:
    """The index of the device that `op` runs on. It raises if the tensors disagree."""
    if arguments.get("device") is not None:
        return index_of(arguments["device"])
    devices = set()
    for name, value in arguments.items():
        for tensor in _tensors(value):
            is_allowed_on_host = tensor.is_cpu and (
                name == signature.host_indices
                or (tensor.dim() == 0 and name not in signature.written)
            )
            if not is_allowed_on_host:
                devices.add(tensor.device)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}")
    (device,) = devices
    if device.type != KIND:
        raise RuntimeError(f"Expected the indices of {op} on {device}, but they are on {KIND}")
    return device.index


def _host_arguments(
    signature: _Signature, arguments: Mapping[str, object], index: int
) -> dict[str, object]:
    hosted = {name: _map_tensors(_host_tensor, value) for name, value in arguments.items()}
    for name in signature.refuse_numbers:
        if isinstance(value := hosted.get(name), int | float | complex):
            dtype = torch.result_type(_tensors(list(hosted.values()))[0], value)
            hosted[name] = torch.tensor(value, dtype=dtype, device=memory.CPU)
    if "device" in signature.names:
        hosted["device"] = memory.CPU
    if "generator" in signature.names:
        if arguments.get("generator") is not None:
            raise RuntimeError(f"Expected a '{KIND}' generator, but found a 'cpu' one")
        hosted["generator"] = module._generator(index)
    return hosted


def _host_tensor(tensor: Tensor) -> Tensor:
    # An empty `out=` tensor is about to be resized, which borrowed memory cannot be.
    if tensor.numel() == 0:
        layout = tensor.shape, tensor.stride()
        return torch.empty_strided(*layout, dtype=tensor.dtype, device=memory.CPU)
    return memory.host_view(tensor)


def _map_tensors(function: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, Tensor)]
    return [value] if isinstance(value, Tensor) else []
