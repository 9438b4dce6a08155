"""A digest of a value that is the same in every process."""

import collections
import hashlib
import pickle
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

_MOST_PARTS = 1_000_000

NameOf: TypeAlias = Callable[[object], str | None]


def digest(
    value: object, *, reads_devices: bool = True, name_of: NameOf | None = None
) -> str | None:
    """``None`` if the value does not pickle, or has more than a million parts.

    A part for which `name_of` returns a text counts as that text.
    """
    hasher = hashlib.sha256()
    try:
        _Hasher(types.SimpleNamespace(write=hasher.update), reads_devices, name_of).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
        return None
    return hasher.hexdigest()


class _Hasher(pickle.Pickler):
    """Plain pickles of equal values differ: in addresses, in sharing, and in the order of sets."""

    def __init__(
        self, sink: types.SimpleNamespace, reads_devices: bool, name_of: NameOf | None
    ) -> None:
        super().__init__(sink, protocol=4)
        self.fast = True  # No memo, so it does not matter whether equal parts are one object.
        self._reads_devices, self._name_of, self._parts = reads_devices, name_of, 0

    def persistent_id(self, value: object) -> str | None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise pickle.PicklingError("too many parts")
        if self._name_of and (name := self._name_of(value)) is not None:
            return name
        if isinstance(value, Tensor):
            return self._of_tensor(value.detach())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, set | frozenset):
            return str(sorted(str(digest(each, name_of=self._name_of)) for each in value))
        if isinstance(value, type | types.FunctionType):
            return value.__qualname__
        return None

    def reducer_override(self, value: object) -> Any:  # Any: pickle's own protocol.
        # A tokenizer's batch also holds encodings, which pickle differently each time.
        return (dict, (value.data,)) if isinstance(value, collections.UserDict) else NotImplemented

    def _of_tensor(self, tensor: Tensor) -> str:
        if tensor.is_nested:
            return str([self._of_tensor(each) for each in tensor.unbind()])
        if not (tensor.is_cpu or self._reads_devices) or tensor.is_meta:
            return str(tensor.dtype)
        if tensor.layout != torch.strided:
            sparse = tensor.cpu().to_sparse().coalesce()
            return self._of_tensor(sparse.indices()) + self._of_tensor(sparse.values())
        flat = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format)
        content = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
        return f"{tensor.dtype}{tuple(tensor.shape)}{content}"
