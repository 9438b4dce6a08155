"""The launcher's pickler. It extends cloudpickle's to keep what that or torch would drop."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import io
import linecache
import marshal
import mmap
import pickle
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import attrs
import cloudpickle
import numpy as np
import torch
from torch import nn

from torchbay.core.messages import describe_error
from torchbay.errors import MisconfigurationException
from torchbay.launch import references, rewrapping, tensors
from torchbay.launch.memory import Layout, SpanReader, Spans
from torchbay.launch.sources import cannot_be_imported, namespace

#: The remedy for anything that cannot be sent to a worker.
USE_TORCHRUN = "or start the script with torchrun, which runs the whole script on each rank"

# A class that went by value must come back as itself: cloudpickle would overwrite its methods
# with copies, which no longer see the script's variables. The key is its id in the caller.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_by_value_lock = threading.RLock()

# Each process has its own. After `from random import choice`, a copy would follow no seed.
_SINGLETONS = {
    id(pkgutil.resolve_name(name)): name
    for name in (
        "random:_inst",
        "numpy.random.mtrand:_rand",
        "torch:default_generator",
        "os:environ",
    )
}
_CACHED_FUNCTION = type(functools.cache(print))


@attrs.frozen
class Payload:
    pickled: bytes
    layout: Layout


@attrs.frozen
class Loaded:
    #: Any: only the sender knows what it sent.
    values: list[Any]
    #: The tensors that left a device.
    offloaded: list[tensors.Offloaded]


class Packer:
    """Pickles values that are read in turn. What they share stays shared.

    :param what: The subject of the error message, if pickling fails.
    :param arena: Takes the bytes of tensors on their way to workers. Results have none.
    :param keys: By id, the objects that the reader has already, and its keys for them.
    """

    def __init__(
        self, what: str, arena: BinaryIO | None = None, keys: Mapping[int, int] | None = None
    ) -> None:
        self._what, self._arena, self._stream = what, arena, io.BytesIO()
        self._pickler = _KeyedPickler(self._stream, keys) if keys else _Pickler(self._stream)
        self._pickler.is_returning = arena is None

    def add(self, value: object) -> None:
        try:
            with _unimportable_by_value():
                self._pickler.dump(value)
        except Exception as error:
            name = references.name_within(value, self._pickler.latest)
            raise MisconfigurationException(
                f"{self._what} cannot be sent to another process"
                f"{f' because of {name}' if name else ''} ({describe_error(error)[:300]}). "
                f"Create generators, locks and open files inside the worker, {USE_TORCHRUN}."
            ) from error

    def ids(self) -> Set[int]:
        """The ids of the objects that are part of what was added."""
        return self._pickler.memo.copy().keys()

    def finish(self) -> Payload:
        self._pickler.dump(dict(self._pickler.classes))
        return Payload(self._stream.getvalue(), self._pickler.spans.write(self._arena))


def pack(
    what: str, value: object, arena: BinaryIO | None = None, keys: Mapping[int, int] | None = None
) -> Payload:
    packer = Packer(what, arena, keys)
    packer.add(value)
    return packer.finish()


def load(
    payload: Payload, arena: int | None = None, look_up: Callable[[int], object] | None = None
) -> Loaded:
    """`arena` is the file's descriptor, and `look_up` gives the object for a key."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return look_up and look_up(key)

    stream, values = io.BytesIO(payload.pickled), []
    unpickler, load_context = (
        Unpickler(stream),
        tensors.LoadContext(SpanReader(payload.layout, arena)),
    )
    token = tensors.load_context.set(load_context)
    try:
        while stream.tell() < len(payload.pickled):
            values.append(unpickler.load())
    finally:
        tensors.load_context.reset(token)
    _received_classes.update({kind: key for key, kind in values.pop().items()})
    return Loaded(values, load_context.offloaded)


def digest(value: object, keys: Mapping[int, int] | None = None) -> bytes:
    """Equal for values with the same contents, in any process. Otherwise it tells their type.

    An object whose id is in `keys` counts as that key, and so differs from any copy of it.
    """
    if type(value) in references.ATOMS:
        return hashlib.sha256(pickle.dumps(value)).digest()
    stream = io.BytesIO()
    pickler = _KeyedDigestPickler(stream, keys) if keys else _DigestPickler(stream)
    try:
        pickler.dump(value)
    except Exception:  # noqa: BLE001 - what does not pickle is known by its type alone
        return type(value).__qualname__.encode()
    return hashlib.sha256(stream.getbuffer()).digest() + pickler.spans.digest()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.spans = Spans()
        self.is_returning = False
        self.classes: dict[int, type] = {}
        #: The one to blame for a failure.
        self.latest: object = None

    def reducer_override(self, obj: object) -> Any:
        self.latest, kind = obj, type(obj)
        if isinstance(obj, type):
            return self._reduce_class(obj)
        if id(obj) in _SINGLETONS:
            return pkgutil.resolve_name, (_SINGLETONS[id(obj)],)
        if isinstance(obj, torch.Tensor):
            return tensors.reduce_tensor(obj, self.spans, self.is_returning) or NotImplemented
        if isinstance(obj, np.ndarray) and kind in (np.ndarray, np.memmap):
            return tensors.reduce_array(obj, self.spans) or NotImplemented
        if isinstance(obj, nn.Module):
            self._keep_buffers_resizable(obj)
            return rewrapping.reduce_module(obj) or NotImplemented
        if isinstance(obj, mmap.mmap):
            return tensors.reduce_mmap(obj, self.spans)
        if isinstance(obj, CodeType):
            return _code, (marshal.dumps(obj), _lines_without_a_file(obj.co_filename))
        # Such as torch.backends.cudnn, whose class has the switches as properties.
        if issubclass(kind, ModuleType) and kind is not ModuleType:
            name = namespace(obj).get("__name__", "")
            if sys.modules.get(name) is obj:
                return importlib.import_module, (name,)
        if kind in (_CACHED_FUNCTION, functools.cached_property):
            return rewrapping.reduce_cache(obj) or NotImplemented
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:
            return rewrapping.reduce_function(obj) or reduced
        return reduced

    def _reduce_class(self, kind: type) -> Any:
        if self.is_returning and kind in _received_classes:
            return _sent_class, (_received_classes[kind],)
        reduced = super().reducer_override(kind)
        if reduced is not NotImplemented and not self.is_returning:
            _sent_classes[id(kind)] = self.classes[id(kind)] = kind
        return reduced

    def _keep_buffers_resizable(self, module: nn.Module) -> None:
        for buffer in vars(module).get("_buffers", {}).values():
            if type(buffer) is torch.Tensor and buffer.is_cpu and buffer.layout == torch.strided:
                self.spans.resizable.add(buffer.untyped_storage().data_ptr())


class _KeyedPickler(_Pickler):
    def __init__(self, stream: io.BytesIO, keys: Mapping[int, int]) -> None:
        super().__init__(stream)
        self._keys = keys

    def persistent_id(self, obj: object) -> int | None:
        return self._keys.get(id(obj))


class _DigestPickler(_Pickler):
    """Code is known by its name and its place, as a test runner may have rewritten it."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and obj is not tuple:
            return tuple, ((f"{obj.__module__}.{obj.__qualname__}",),)
        if isinstance(obj, FunctionType):
            name = f"{obj.__module__}.{obj.__qualname__}:{obj.__code__.co_firstlineno}"
            is_made = "<" in obj.__qualname__  # The same code may hold other values.
            held = references.variables(obj) if is_made and obj.__closure__ else {}
            cells = [held.get(each) for each in obj.__code__.co_freevars]
            return tuple, ((name, cells, is_made and obj.__defaults__),)
        return super().reducer_override(obj)


class _KeyedDigestPickler(_KeyedPickler, _DigestPickler):
    pass


@contextlib.contextmanager
def _unimportable_by_value() -> Iterator[None]:
    with _by_value_lock, contextlib.ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            if name not in registered and cannot_be_imported(name):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _lines_without_a_file(name: str) -> Sequence[str] | None:
    """The source of a notebook's cell, which only Python's cache of lines has."""
    entry = linecache.cache.get(name)
    return entry[2] if entry and len(entry) == 4 and entry[1] is None else None


def _code(marshalled: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(marshalled)  # cloudpickle would drop the file's name.
    if lines is not None:
        name = code.co_filename
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return code


def _sent_class(key: int) -> type:
    return _sent_classes[key]
