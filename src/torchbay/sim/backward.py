"""Backward passes that work on sim:1, and that raise their errors instead of aborting Python."""

import functools
import threading

import torch

from torchbay.sim.libraries import Kernel

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# A call into C that the interpreter never inlines, so that it always looks for a pending error.
_notice_pending_error = functools.partial(int)
_rescued = threading.local()


class Guard(torch._C._acc.DeviceGuard):
    """torch asks it for its type while it unwinds from an error, in a place that may not throw.

    Python refuses to run a function while an error is pending. So this takes the error out of the
    way, and `_run_backward` raises it afterwards.
    """

    def type_(self) -> torch._C._autograd.DeviceType:  # type: ignore[override]  # The stub is wrong.
        try:
            _notice_pending_error()
        except SystemError as error:
            _rescued.error = error.__cause__
        return _TYPE


def _run_backward(run: Kernel, /, *args: object, **kwargs: object) -> object:
    try:
        # Autograd sees only one device in a Python backend, so it has no thread for sim:1.
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)
    except SystemError:  # torch has failed, and has no error to show for it.
        if getattr(_rescued, "error", None) is None:
            raise
    # Outside the handler, so that the error keeps its own cause and context.
    raise vars(_rescued).pop("error")


def register() -> None:
    run = torch.autograd.graph._engine_run_backward
    guarded = functools.wraps(run)(functools.partial(_run_backward, run))
    for owner in (torch.autograd, torch.autograd.graph):
        setattr(owner, run.__name__, guarded)
