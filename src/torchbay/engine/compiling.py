"""Keeping ``torch.compile`` from breaking a worker's calls when it is put around them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._compile import _disable_dynamo

P = ParamSpec("P")
R = TypeVar("R")


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """The public ``torch.compiler.disable`` would import the compiler at once."""
    # It sets an attribute on what it is given, which a bound method refuses.
    return _disable_dynamo(functools.partial(function))


def compiled_only_with_its_caller(function: Callable[P, R]) -> Callable[P, R]:
    """Compiled alone, with ``trace_autograd_ops``, a backward pass finds no leaves to train."""
    skip = _FrameAction.SKIP
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(skip, skip))
    return function
