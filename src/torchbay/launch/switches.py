"""The global switches that a script may have set, and that a new interpreter would not have."""

# ruff: noqa: SLF001 - several switches have only a private getter

import functools
import importlib
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from torchbay.accelerators.table import BUILT_IN

_ABSENT = object()
_SMALLEST = sys.float_info.min


@attrs.frozen
class Switch:
    name: str
    # Any: each switch has a type of its own.
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _find(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch)


def attribute_switch(path: str) -> Switch:
    holder, _, name = path.rpartition(".")
    return Switch(path, lambda: _find(path), lambda value: setattr(_find(holder), name, value))


def function_switch(setter: str, getter: str | None = None) -> Switch:
    return Switch(setter, lambda: _find(getter or setter)(), lambda value: _find(setter)(value))


def _reduction(kind: str) -> Switch:
    plain = attribute_switch(f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction")
    name = f"{plain.name}_split_k"
    return Switch(name, lambda: (plain.read(), _find(name)), plain.write)


def _autocast(kind: str) -> Switch:
    def write(dtype: torch.dtype | None) -> None:
        torch.set_autocast_enabled(kind, dtype is not None)
        torch.set_autocast_dtype(kind, dtype or torch.get_autocast_dtype(kind))

    def read() -> torch.dtype | None:
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    return Switch(f"autocast.{kind}", read, write)


def _has_autocast(name: str) -> bool:
    try:
        return torch.amp.autocast_mode.is_autocast_available(name)
    except RuntimeError:  # The name of a backend, but not of a kind of device.
        return False


def _global_hooks(module: ModuleType) -> Iterator[Switch]:
    """Their tables are filled in place, as handles and other modules refer to them."""
    for name, table in vars(module).items():
        if name.startswith("_global_") and isinstance(table, dict):
            yield Switch(name, table.copy, functools.partial(_refill, table))


def _refill(table: dict[int, object], hooks: dict[int, object]) -> None:
    table.clear()
    table.update(hooks)


def _config(module: str) -> Switch:
    """A config of the compiler, which takes seconds to import, and so only if it was changed."""
    return Switch(
        module,
        lambda: sys.modules[module]._get_dict(skip_default=True) if module in sys.modules else {},
        lambda changed: importlib.import_module(module).load_config(changed),
    )


def _raise_next_hook_id(least: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, least)


#: In the order of setting: a switch that overwrites others comes before them.
SWITCHES = [
    function_switch("set_float32_matmul_precision", "get_float32_matmul_precision"),
    *(
        attribute_switch(f"backends.{each}")
        for each in (
            "cuda.matmul.allow_tf32",
            "cudnn.allow_tf32",
            "mkldnn.allow_tf32",
            "fp32_precision",
            "cudnn.fp32_precision",
            "mkldnn.fp32_precision",
            "cuda.matmul.fp32_precision",
            "cudnn.conv.fp32_precision",
            "cudnn.rnn.fp32_precision",
            "mkldnn.matmul.fp32_precision",
            "mkldnn.conv.fp32_precision",
            "mkldnn.rnn.fp32_precision",
            "cuda.matmul.allow_fp16_accumulation",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "cuda.matmul.prefer_cublaslt_grouped_gemm",
            "cudnn.enabled",
            "cudnn.benchmark",
            "cudnn.benchmark_limit",
            "cudnn.deterministic",
            "cudnn.depthwise_kernel",
            "miopen.immediate",
            "mkldnn.enabled",
            "mkldnn.deterministic",
            "opt_einsum.enabled",
            "opt_einsum.strategy",
            "python_native.cutedsl.enabled",
            "python_native.helion.enabled",
            "python_native.triton.enabled",
            "quantized.engine",
        )
    ),
    _reduction("fp16"),
    _reduction("bf16"),
    *(
        function_switch(f"backends.cuda.enable_{each}_sdp", f"backends.cuda.{each}_sdp_enabled")
        for each in ("flash", "mem_efficient", "math", "cudnn")
    ),
    function_switch(
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp",
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
    ),
    *(
        function_switch(f"backends.cuda.preferred_{each}_library")
        for each in ("linalg", "blas", "rocm_fa")
    ),
    function_switch("backends.mha.set_fastpath_enabled", "backends.mha.get_fastpath_enabled"),
    function_switch("backends.nnpack.set_flags", "_C._get_nnpack_enabled"),
    *map(_autocast, filter(_has_autocast, BUILT_IN)),
    function_switch("set_default_dtype", "get_default_dtype"),
    function_switch("set_deterministic_debug_mode", "get_deterministic_debug_mode"),
    attribute_switch("utils.deterministic.fill_uninitialized_memory"),
    function_switch("set_warn_always", "is_warn_always_enabled"),
    function_switch("set_grad_enabled", "is_grad_enabled"),
    function_switch("autograd.set_multithreading_enabled", "_C._is_multithreading_enabled"),
    function_switch("multiprocessing.set_sharing_strategy", "multiprocessing.get_sharing_strategy"),
    # Only fork: loader workers that start in another way could not find the script's classes.
    Switch(
        "multiprocessing.set_start_method",
        lambda: multiprocessing.get_start_method(allow_none=True) == "fork",
        lambda forks: forks and multiprocessing.set_start_method("fork", force=True),
    ),
    function_switch("hub.set_dir", "hub.get_dir"),
    *(
        function_switch(f"__future__.set_{name}", f"__future__.get_{name}")
        for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")
    ),
    Switch(
        "autograd.set_detect_anomaly",
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda flags: torch.set_anomaly_enabled(*flags),
    ),
    Switch("set_flush_denormal", lambda: _SMALLEST / 2 == 0, torch.set_flush_denormal),
    Switch(
        "set_printoptions",
        lambda: dict(vars(torch._tensor_str.PRINT_OPTS)),
        vars(torch._tensor_str.PRINT_OPTS).update,
    ),
    *_global_hooks(torch.nn.modules.module),
    *_global_hooks(sys.modules["torch.optim.optimizer"]),
    attribute_switch("nn.modules.module._global_is_full_backward_hook"),
    # Or a hook that the worker adds would take the key of one that it was given.
    Switch("hook ids", lambda: RemovableHandle.next_id, _raise_next_hook_id),
    *(_config(f"torch.{each}.config") for each in ("_dynamo", "_inductor", "_functorch")),
    Switch("numpy.seterr", np.geterr, lambda modes: np.seterr(**modes)),
    Switch("sys.setrecursionlimit", sys.getrecursionlimit, sys.setrecursionlimit),
]


def read_switches() -> dict[str, object]:
    # Some switches warn that they are old or experimental, which the script has heard.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {each.name: value for each in SWITCHES if (value := _read(each)) is not _ABSENT}


def write_switches(values: dict[str, object]) -> None:
    # Only those that differ: some import the compiler, and some pin a value that is inherited.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for switch in SWITCHES:
            if switch.name in values and _read(switch) != values[switch.name]:
                switch.write(values[switch.name])


def _read(switch: Switch) -> object:
    try:
        return switch.read()
    except (AttributeError, RuntimeError):  # This torch lacks it, or a newer switch was used.
        return _ABSENT
