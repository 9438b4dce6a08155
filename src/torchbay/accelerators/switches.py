"""torch's global switches for kinds of device: those under ``torch.backends``, and autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch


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


#: In the order of setting: a switch that overwrites others comes before them.
DEVICE_SWITCHES = [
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
    *map(_autocast, ("cpu", "cuda", "xpu", "mps")),
]
