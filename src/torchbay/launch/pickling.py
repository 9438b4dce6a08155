"""The launcher's pickler. It extends cloudpickle's to keep what that or torch would drop."""

import contextlib
import functools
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
from collections.abc import Iterator, Mapping, Sequence, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO, TypeAlias

import attrs
import cloudpickle
import numpy as np
import torch
from torch import nn
from typing_extensions import Format, get_annotations

from torchbay.core.messages import describe_error
from torchbay.launch import memory, references, rewrapping, tensors
from torchbay.launch.refusals import NotSentError, not_sent
from torchbay.launch.sources import (
    Variable,
    cannot_be_imported,
    in_libraries,
    is_library,
    is_own,
    namespace,
)

# A class that went by value must come back as itself: cloudpickle would overwrite its methods
# with copies, which no longer see the script's variables. The key is its id in the caller.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_by_value_lock = threading.RLock()

#: Each process has its own. After `from random import choice`, a copy would follow no seed.
SINGLETONS = {
    id(pkgutil.resolve_name(name)): name
    for name in (
        "random:_inst",
        "numpy.random.mtrand:_rand",
        "torch:default_generator",
        "os:environ",
        "dataclasses:MISSING",
        "dataclasses:_HAS_DEFAULT_FACTORY",  # Among the defaults of a dataclass's `__init__`.
    )
}
#: By id, the objects that the reader has already, and where it has them.
Keys: TypeAlias = Mapping[int, Variable]

_CACHED_FUNCTION = type(functools.cache(print))


@attrs.frozen
class Payload:
    pickled: bytes
    blocks: list[memory.Block]
    #: Their bytes, or their range in the arena.
    contents: bytes | range


class Packer:
    """Pickles values that are read in turn. What they share stays shared.

    :param what: The subject of the error message, if pickling fails.
    :param arena: Takes the bytes of tensors on their way to workers. Results have none.
    """

    def __init__(self, what: str, arena: BinaryIO | None = None, keys: Keys | None = None) -> None:
        self._what, self._arena, self._stream = what, arena, io.BytesIO()
        self._pickler = _KeyedPickler(self._stream, keys) if keys else _Pickler(self._stream)
        self._pickler.is_returning = arena is None

    def add(self, value: object) -> None:
        try:
            with _unimportable_by_value():
                self._pickler.dump(value)
        except Exception as error:
            name = references.name_within(value, self._pickler.latest)
            refusal = not_sent(
                f"{self._what} cannot be sent to another process"
                f"{f' because of {name}' if name else ''} ({describe_error(error)[:300]})",
                "Create generators, locks and open files inside the worker",
            )
            refusal.culprit = self._pickler.latest
            raise refusal from error

    def ids(self) -> Set[int]:
        """The ids of the objects that are part of what was added."""
        return self._pickler.memo.copy().keys()

    def finish(self) -> Payload:
        self._pickler.dump(dict(self._pickler.classes))
        return Payload(self._stream.getvalue(), *self._pickler.spans.write(self._arena))


def pack(
    what: str, value: object, arena: BinaryIO | None = None, keys: Keys | None = None
) -> Payload:
    packer = Packer(what, arena, keys)
    packer.add(value)
    return packer.finish()


def can_pickle(value: object, keys: Keys | None = None) -> bool:
    try:
        Packer("It", keys=keys).add(value)
    except NotSentError:
        return False
    return True


# Any: only the sender knows what it sent.
def load(
    payload: Payload,
    arena: int | None = None,
    device: torch.device | None = None,
    known: Mapping[Variable, object] | None = None,
) -> list[Any]:
    """The values that were added.

    :param arena: The file's descriptor.
    :param device: Gets the tensors that were on a device of its kind.
    :param known: The values of keys that are not set yet.
    """

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Variable) -> object:
            return known[key] if known and key in known else key.get()

    stream, values = io.BytesIO(payload.pickled), []
    unpickler = Unpickler(stream)
    token = tensors.reading.set((memory.read(payload.blocks, payload.contents, arena), device))
    try:
        while stream.tell() < len(payload.pickled):
            values.append(unpickler.load())
    finally:
        tensors.reading.reset(token)
    _received_classes.update({kind: key for key, kind in values.pop().items()})
    return values


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.spans = memory.Spans()
        self.is_returning = False
        self.classes: dict[int, type] = {}
        #: The one to blame for a failure.
        self.latest: object = None

    def reducer_override(self, obj: object) -> Any:
        self.latest, kind = obj, type(obj)
        if isinstance(obj, type):
            return self._reduce_class(obj)
        if id(obj) in SINGLETONS:
            return pkgutil.resolve_name, (SINGLETONS[id(obj)],)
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
        return self._reduce_plain_function(obj) if isinstance(obj, FunctionType) else NotImplemented

    def _reduce_plain_function(self, function: FunctionType) -> Any:
        try:
            reduced = super().reducer_override(function)
        except NameError:  # From Python 3.14, reading annotations evaluates them.
            annotate = function.__annotate__  # type: ignore[attr-defined,unused-ignore]
            function.__annotations__ = get_annotations(function, format=Format.STRING)
            try:
                reduced = super().reducer_override(function)
            finally:
                function.__annotate__ = annotate  # type: ignore[attr-defined,unused-ignore]
        if reduced is NotImplemented:
            return reduced
        return rewrapping.reduce_function(function) or _reduce_replaced(function) or reduced

    def _reduce_class(self, kind: type) -> Any:
        if self.is_returning and kind in _received_classes:
            return _sent_class, (_received_classes[kind],)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented:
            return reduced
        # An extension's class often names a module that lacks it, and a copy of it would not work.
        if not is_own(kind.__module__) and (home := in_libraries([kind]).get(id(kind))):
            return home.get, ()
        if replaced := _reduce_replaced(kind):
            return replaced
        if not self.is_returning:
            _sent_classes[id(kind)] = self.classes[id(kind)] = kind
        return reduced

    def _keep_buffers_resizable(self, module: nn.Module) -> None:
        for buffer in vars(module).get("_buffers", {}).values():
            if type(buffer) is torch.Tensor and buffer.is_cpu and buffer.layout == torch.strided:
                self.spans.resizable.add(buffer.untyped_storage().data_ptr())


class _KeyedPickler(_Pickler):
    def __init__(self, stream: io.BytesIO, keys: Keys) -> None:
        super().__init__(stream)
        self._keys = keys

    def persistent_id(self, obj: object) -> Variable | None:
        return self._keys.get(id(obj))


def _reduce_replaced(code: FunctionType | type) -> tensors.Reduced | None:
    """A library's function or class whose name the script has given to its own goes by that name.

    A patch often calls it, and a copy would have its own copies of the library's variables.
    """
    variable = Variable(code.__module__, tuple(code.__qualname__.split(".")))
    if is_library(variable.module) and references.home(code) != "__main__":
        with contextlib.suppress(AttributeError):  # It is local to a function.
            if references.home(variable.get()) == "__main__":
                return _not_yet_replaced, (variable,)
    return None


def _not_yet_replaced(variable: Variable) -> object:
    if references.home(code := variable.get()) == "__main__":
        raise not_sent(
            f"The script has patched {variable}, and a rank needs the original during the run",
            "Patch it in an imported module",
        )
    return code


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
