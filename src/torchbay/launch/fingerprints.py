"""Telling whether a variable has the same value in two processes, whatever kind of object it is."""

import argparse
import collections
import enum
import functools
import math
import pickle
from collections.abc import Container
from types import FunctionType, MethodType, ModuleType, SimpleNamespace

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from torchbay.distributed.digests import digest
from torchbay.launch import references
from torchbay.launch.file_maps import FileMaps
from torchbay.launch.pickling import SINGLETONS, can_pickle
from torchbay.launch.sources import is_own, namespace
from torchbay.launch.tensors import Array

_COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque)
# What holds the user's values, as against a library's private state.
_OPEN = (
    *_COLLECTIONS,
    FunctionType,
    Tensor,
    np.ndarray,
    nn.Module,
    torch.optim.Optimizer,
    SimpleNamespace,
    argparse.Namespace,
    MethodType,
    functools.partial,
)
_LARGE = 2**16


def fingerprint(
    value: object, keys: Container[int] = (), *, is_shallow: bool = False
) -> str | None:
    """The value's digest, or ``None`` if it has none.

    Code counts as its name and its place, and a library's object that does not pickle as its type.

    :param keys: An object whose id is among these is not read, and differs from a copy.
    :param is_shallow: Whether to pass over what is large, and over all objects of libraries.
    """
    try:
        return _Namer(keys, is_shallow).digest(value)
    except Exception:  # noqa: BLE001 - an object's own `__reduce__` may raise anything
        return None


class _Namer:
    """Gives `digest` a text for each part that plain pickling would get wrong."""

    def __init__(self, keys: Container[int], is_shallow: bool) -> None:
        self._keys, self._is_shallow = keys, is_shallow
        self._maps = FileMaps()
        #: By id. The objects are kept, so that no id is used again.
        self._seen: dict[int, tuple[int, object]] = {}
        self._is_in_library = False

    def digest(self, value: object) -> str:
        if (found := digest(value, name_of=self._name)) is None:
            raise pickle.PicklingError
        return found

    def _name(self, value: object) -> str | None:
        kind = type(value)
        if kind in references.ATOMS:
            return None
        if id(value) in self._keys:
            return "key"
        if isinstance(value, ModuleType):
            return f"module {namespace(value).get('__name__')}"
        if isinstance(value, enum.EnumMeta) and is_own(value.__module__):
            return f"{value.__module__}.{value.__qualname__}{list(value.__members__)}"
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}"
        if id(value) in SINGLETONS:
            return SINGLETONS[id(value)]
        if self._is_shallow and isinstance(value, _COLLECTIONS) and len(value) > _LARGE:
            return f"{len(value)} items"
        if kind is tuple:
            return None
        if id(value) in self._seen:
            return f"part {self._seen[id(value)][0]}"
        if isinstance(value, _OPEN) or is_own(kind.__module__) or self._is_in_library:
            self._seen[id(value)] = len(self._seen), value
            return self._of_contents(value)
        return kind.__qualname__ if self._is_shallow else self._of_library_object(value)

    def _of_contents(self, value: object) -> str | None:
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, Tensor | np.ndarray):
            return self._of_array(value)
        if isinstance(value, functools.cached_property):
            return self.digest(value.func)
        if reduce := cloudpickle.Pickler.dispatch_table.get(type(value)):  # Such as a property.
            return self.digest(reduce(value)[1:])
        return None

    def _of_library_object(self, value: object) -> str:
        self._is_in_library = True
        try:
            return self.digest(value)
        except Exception:
            if can_pickle(value):  # It is only too large, so it has to be sent.
                raise
            return type(value).__qualname__
        finally:
            self._is_in_library = False

    def _of_function(self, function: FunctionType) -> str:
        # Not by its instructions, which a test runner may have rewritten.
        code = function.__code__
        name = f"{function.__module__}.{function.__qualname__}:{code.co_firstlineno}"
        if "<" not in function.__qualname__:
            return name
        held = references.variables(function) if function.__closure__ else {}
        return name + self.digest((*map(held.get, code.co_freevars), function.__defaults__))

    def _of_array(self, array: "Tensor | Array") -> str | None:
        if isinstance(array, Tensor) and (nn.parameter.is_lazy(array) or array.is_nested):
            return None
        form = f"{array.dtype}{tuple(array.shape)}"
        is_large = math.prod(array.shape) > _LARGE
        if is_large and self._is_shallow:
            return form
        if isinstance(array, np.ndarray):
            self._maps.note(array)
            return self._in_file(array.ctypes.data, form) if is_large else None
        form += f"{array.requires_grad}{sorted(vars(array))}"
        is_plain = array.is_cpu and array.layout == torch.strided
        in_file = is_large and is_plain and self._in_file(array.data_ptr(), form)
        if content := in_file or digest(array):
            return form + content
        raise pickle.PicklingError

    def _in_file(self, address: int, form: str) -> str | None:
        """A mapped file may be far too large to read."""
        found = self._maps.find(address, 1)
        return f"{form}{found.file}{address - found.address}" if found else None
