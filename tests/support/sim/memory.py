"""Device memory, which is host memory under another label. Nothing here copies."""

import ctypes

import torch

from .module import KIND

_CPU = torch.device("cpu")
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12  # torch imports this device type as PrivateUse1


class _DLTensorHead(ctypes.Structure):
    """The first fields of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == KIND


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "plain", tensor)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """It works where the trait no_storage hides the storage from others."""
    return torch._C.TensorBase.untyped_storage(unwrapped(tensor))


def run_on_metadata(op, *args, **kwargs):
    """Run the CPU's kernel on device tensors as they are; `op` must not touch their values."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def point_at(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    run_on_metadata(set_storage, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _relabel(host: torch.Tensor, index: int) -> torch.Tensor:
    capsule = torch._C._to_dlpack(host)
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type = _DLPACK_EXTENSION_DEVICE
    head.device_id = index
    return torch._C._from_dlpack(capsule)


def device_storage(host: torch.UntypedStorage, index: int) -> torch.UntypedStorage:
    """Return a device storage that shares the memory of `host` and keeps it alive."""
    data = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host)
    return storage_of(_relabel(data, index))


def adopt(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """Give the device tensor `tensor` the memory and the layout of `host`."""
    point_at(tensor, device_storage(host.untyped_storage(), tensor.device.index), host)


def device_view(host: torch.Tensor, index: int) -> torch.Tensor:
    """Return a device tensor that shares the memory of `host` and keeps it alive."""
    tensor = _relabel(host, index)
    if tensor.stride() != host.stride():  # DLPack may normalise the strides of unit dimensions
        adopt(tensor, host)
    return tensor


def host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a CPU storage over the same memory, valid only while `storage` lives."""
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same memory, valid only while `tensor` lives."""
    if not on_device(tensor):
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    point_at(host, host_storage(storage_of(tensor)), tensor)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host
