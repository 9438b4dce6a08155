"""Going on without a check, and saying so, where mypy's internals are not as they were.

This uses only mypy's published plugin interface, which the checks themselves must go beyond.
"""

from collections.abc import Callable
from typing import TypeVar

from mypy.plugin import FunctionContext, FunctionSigContext, MethodContext, MethodSigContext
from mypy.types import FunctionLike, Type
from mypy.version import __version__

from torchbay.core.messages import describe_error

C = TypeVar("C", FunctionContext, MethodContext)
S = TypeVar("S", FunctionSigContext, MethodSigContext)


def unsupported(error: Exception) -> str:
    return (
        f"The torchbay plugin does not support the internals of mypy {__version__} "
        f"({describe_error(error)}). Upgrade torchbay, or use an earlier mypy."
    )


def call_hook(check: Callable[[C], None]) -> Callable[[C], Type]:
    """A hook that makes a check and leaves the call's type alone."""

    def hook(ctx: C) -> Type:
        try:
            check(ctx)
        except Exception as error:  # noqa: BLE001 - reported, where mypy would crash
            _report(ctx, error)
        return ctx.default_return_type

    return hook


def signature_hook(change: Callable[[S], FunctionLike]) -> Callable[[S], FunctionLike]:
    def hook(ctx: S) -> FunctionLike:
        try:
            return change(ctx)
        except Exception as error:  # noqa: BLE001 - reported, where mypy would crash
            _report(ctx, error)
            return ctx.default_signature

    return hook


def _report(
    ctx: FunctionContext | FunctionSigContext | MethodContext | MethodSigContext, error: Exception
) -> None:
    # A note, because the user's code is not at fault.
    ctx.api.msg.note(f"{unsupported(error)} This call is not fully checked.", ctx.context)
