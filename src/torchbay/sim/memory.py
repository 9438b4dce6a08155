"""Device memory, which is host memory under another label. Nothing here copies."""

import ctypes
import weakref

import attrs
import torch
from torch import Tensor, UntypedStorage

from torchbay.accelerators.sim import DEVICE_COUNT
from torchbay.sim.libraries import Operator

CPU = torch.device("cpu")

_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_DLPACK_EXTENSION_DEVICE = 12  # torch imports this device type as PrivateUse1.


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


@attrs.define
class Usage:
    """The bytes that one device holds."""

    current: int = 0
    peak: int = 0
    _sizes: dict[weakref.ref[UntypedStorage], int] = attrs.Factory(dict)

    def add(self, storage: UntypedStorage) -> None:
        if (reference := weakref.ref(storage, self._remove)) not in self._sizes:
            self._sizes[reference] = size = storage.nbytes()
            self.current += size
            self.peak = max(self.peak, self.current)

    def _remove(self, reference: weakref.ref[UntypedStorage]) -> None:
        self.current -= self._sizes.pop(reference, 0)


usage = [Usage() for _ in range(DEVICE_COUNT)]


def storage_of(tensor: Tensor) -> UntypedStorage:
    return torch._C.TensorBase.untyped_storage(tensor)


def run_on_metadata(op: Operator, /, *args: object, **kwargs: object) -> object:
    """Run the CPU's kernel on device tensors as they are. `op` must not touch their values."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def point_at(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    run_on_metadata(_SET_STORAGE, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _relabel(host: Tensor, index: int) -> Tensor:
    usage[index].add(storage_of(host))
    capsule = torch._C._to_dlpack(host)
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type = _DLPACK_EXTENSION_DEVICE
    head.device_id = index
    return torch._C._from_dlpack(capsule)


def device_storage(host: UntypedStorage, index: int) -> UntypedStorage:
    """A device storage that shares the memory of `host` and keeps it alive."""
    return storage_of(_relabel(torch.empty(0, dtype=torch.uint8, device=CPU).set_(host), index))


def adopt(tensor: Tensor, host: Tensor) -> None:
    """Give the device tensor `tensor` the memory and the layout of `host`."""
    point_at(tensor, device_storage(host.untyped_storage(), tensor.device.index), host)


def device_view(host: Tensor, index: int) -> Tensor:
    """A device tensor that shares the memory of `host` and keeps it alive."""
    tensor = _relabel(host, index)
    if tensor.stride() != host.stride():  # DLPack may normalise the strides of unit dimensions.
        adopt(tensor, host)
    return tensor


def host_storage(storage: UntypedStorage) -> UntypedStorage:
    """A CPU storage over the same memory, valid only while `storage` lives."""
    borrow = torch._C._construct_storage_from_data_pointer
    return borrow(storage.data_ptr(), CPU, storage.nbytes())  # type: ignore[return-value]  # A wrong stub.


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory, valid only while `tensor` lives."""
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    host.set_(host_storage(storage_of(tensor)), *layout)
    if tensor.is_conj():
        torch._C._set_conj(host, True)
    if tensor.is_neg():
        torch._C._set_neg(host, True)
    return host
