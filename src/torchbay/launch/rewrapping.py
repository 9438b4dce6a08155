"""Wrappers that do not pickle: compiled code, parametrized modules and cached functions.

Each is taken apart here and wrapped again in the worker. torch has no public way to ask how
something was wrapped, so this reads its private attributes, and tests run against each release.
"""

# ruff: noqa: SLF001

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from torchbay.launch.sources import cannot_be_imported
from torchbay.launch.tensors import Reduced

_DYNAMO = "torch._dynamo.eval_frame"
_COMPILED_CALL = "_compiled_call_impl"


def reduce_function(function: FunctionType) -> Reduced | None:
    """For the result of ``torch.compile`` or ``torch.compiler.disable``."""
    # By its code: a decorator around it copies its name and its attributes.
    if function.__globals__.get("__name__") != _DYNAMO:
        return None
    marks = vars(function)
    if function.__code__.co_name == "compile_wrapper":
        return _compile, (_original(function), _options(_context(function)))
    if marks.get("_torchdynamo_disable"):
        is_recursive = marks.get("_torchdynamo_disable_recursive", True)
        return torch.compiler.disable, (_original(function), is_recursive)
    return None


def reduce_module(module: nn.Module) -> Reduced | None:
    dynamo = sys.modules.get(_DYNAMO)
    if dynamo and type(module) is dynamo.OptimizedModule:
        hooks = {name: value for name, value in vars(module).items() if "_hook" in name}
        arguments = module._orig_mod, _options(module.dynamo_ctx)
        return _compile, arguments, hooks, None, None, _update
    compiled = vars(module).get(_COMPILED_CALL)
    # Not `is_parametrized`, which looks up an attribute that a wrapper may pass on.
    names = list(vars(module).get("_modules", {}).get("parametrizations") or ())
    is_parametrized = bool(names) and type(module).__module__ == parametrize.__name__
    if compiled is None and not is_parametrized:
        return None
    # Any: the stubs of nn.Module lack `__getstate__`'s types.
    kind: Any = type(module).__bases__[0] if is_parametrized else type(module)
    options = None if compiled is None else _options(_context(compiled))
    blank = kind, names if is_parametrized else []
    return _blank_module, blank, (kind.__getstate__(module), options), None, None, _set_state


# Any: the class of what `lru_cache` returns is private.
def reduce_cache(cache: Any) -> Reduced | None:
    """For ``cached_property``, which holds a lock, and ``lru_cache``, which goes by its name."""
    if isinstance(cache, functools.cached_property):
        return functools.cached_property, (cache.func,), {"attrname": cache.attrname}
    module, name = cache.__module__, getattr(cache, "__qualname__", "<unnamed>")
    if module != "__main__" and "<" not in name and not cannot_be_imported(module):
        return None
    return _cached, (cache.__wrapped__, cache.cache_parameters())


def _cached(function: Callable[..., object], options: dict[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


def _original(wrapper: FunctionType) -> object:
    inner = vars(wrapper)["_torchdynamo_orig_callable"]
    is_inlined = getattr(inner, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils"
    return inner.__wrapped__ if is_inlined else inner


def _context(wrapper: Callable[..., object]) -> object:
    return inspect.getclosurevars(wrapper).nonlocals["self"]


# Any, from here on: torch's private classes, and the keywords of `torch.compile`.
def _options(context: Any) -> dict[str, Any] | None:
    """The keywords of ``torch.compile``, or ``None`` for ``torch.compiler.disable``."""
    if context.callback is None:
        return None
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return options | {"options": backend.config or None}
    if isinstance(backend, torch._TorchCompileWrapper):
        return options | {"backend": backend.compiler_fn, **backend.kwargs}
    return options | {"backend": backend}


def _compile(original: Any, options: dict[str, Any] | None) -> object:
    wrap: Any = torch.compiler.disable if options is None else torch.compile
    return wrap(original, **options or {})


def _update(module: nn.Module, attributes: dict[str, object]) -> None:
    vars(module).update(attributes)


def _blank_module(kind: type[nn.Module], parametrized: list[str]) -> nn.Module:
    module = kind.__new__(kind)
    if parametrized:
        parametrize._inject_new_class(module)
    for name in parametrized:
        parametrize._inject_property(module, name)
    return module


def _set_state(module: Any, state: tuple[object, dict[str, Any] | None]) -> None:
    attributes, options = state
    module.__setstate__(attributes)
    if options is not None:
        module.compile(**options)
