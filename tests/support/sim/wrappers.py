"""Device tensors that are not plain: a wrapper subclass, and tensors that show no storage."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchbay.accelerators.sim import KIND
from torchbay.sim import memory

from .traits import ACTIVE

_kernel = threading.local()


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == KIND


def unwrapped(tensor):
    return getattr(tensor, "plain", tensor)


class Wrapper(torch.Tensor):
    """It has no memory. The plain device tensor inside does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=inner.device)
        torch._C._set_conj(self, inner.is_conj())
        torch._C._set_neg(self, inner.is_neg())
        self.plain = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if "mode" in ACTIVE:
            raise RuntimeError(f"{op} needs the dispatch mode of {KIND}")
        return _run(op, args, kwargs or {})


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arrives = kwargs.get("device") is not None and kwargs["device"].type == KIND
        return _run(op, args, kwargs) if arrives or Wrapper in types else op(*args, **kwargs)


def wrapped(tensor):
    """What a kernel returns for a new tensor."""
    is_wanted = not getattr(_kernel, "is_running", False)
    return Wrapper(tensor) if is_wanted and on_device(tensor) else tensor


def _run(op, args, kwargs):
    given = {id(each.plain): each for each in tree_leaves((args, kwargs)) if type(each) is Wrapper}
    inner_args, inner_kwargs = tree_map_only(Wrapper, unwrapped, (args, kwargs))
    _kernel.is_running = True
    try:
        result = op(*inner_args, **inner_kwargs)
    finally:
        _kernel.is_running = False
    for each in given.values():
        if (each.shape, each.stride()) != (each.plain.shape, each.plain.stride()):
            memory.point_at(each, memory.storage_of(each.plain), each.plain)
    return tree_map_only(
        torch.Tensor, lambda each: given[id(each)] if id(each) in given else wrapped(each), result
    )


def _hide(name, error_type, message):
    method = getattr(torch.Tensor, name)

    def on_the_host_only(tensor):
        if on_device(tensor):
            raise error_type(message)
        return method(tensor)

    setattr(torch.Tensor, name, on_the_host_only)


def register() -> None:
    if ACTIVE & {"subclass", "mode"}:
        device_view, storage_of = memory.device_view, memory.storage_of
        memory.device_view = lambda host, index: wrapped(device_view(host, index))
        memory.storage_of = lambda tensor: storage_of(unwrapped(tensor))
    if "mode" in ACTIVE:
        _Mode().__enter__()
    if "no_storage" in ACTIVE:
        _hide("data_ptr", RuntimeError, "Cannot access data pointer of Tensor without storage")
        _hide("untyped_storage", NotImplementedError, "Cannot access storage of OpaqueTensorImpl")
        has_storage = torch._C._has_storage
        torch._C._has_storage = lambda tensor: has_storage(tensor) and not on_device(tensor)
