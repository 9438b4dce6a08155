"""Giving torch a kernel, and taking it back."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

# Any: each operator has types of its own.
Operator: TypeAlias = "OpOverload[..., Any]"
Kernel: TypeAlias = Callable[..., Any]

KEY = "PrivateUse1"
#: For an operator that torch takes apart above autograd, so that the parts bring their gradients.
ABOVE_AUTOGRAD = ("AutogradPrivateUse1", KEY)

# Registrations last only as long as their library does.
_fallbacks = torch.library.Library("_", "IMPL")
_libraries: dict[Operator, list[torch.library.Library]] = {}


def implement(op: Operator, kernel: Kernel, *keys: str) -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.setdefault(op, []).append(library)
    for key in keys or [KEY]:
        library.impl(op, kernel, key)


def withdraw(op: Operator) -> None:
    for library in _libraries.pop(op, ()):
        library._destroy()


def fall_back(kernel: Kernel, key: str) -> None:
    _fallbacks.fallback(kernel, key)
