"""Keeping ``torch.compile`` from breaking a worker's calls when it is put around them."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

P = ParamSpec("P")
R = TypeVar("R")


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """``torch.compiler.disable``, put off until the first call as it imports the compiler."""
    disabled: Callable[P, R] | None = None

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        disabled = disabled or torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return disabled(*args, **kwargs)

    return call


def compiled_only_with_its_caller(function: Callable[P, R]) -> Callable[P, R]:
    """Compiled alone, with ``trace_autograd_ops``, a backward pass finds no leaves to train."""
    skip = _FrameAction.SKIP
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(skip, skip))
    return function
