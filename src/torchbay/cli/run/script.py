"""Running the user's script in this process, on one device."""

import contextlib
import importlib.util
import runpy
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchbay.cli.run.findings import Findings, Operators
from torchbay.cli.run.job import Job
from torchbay.core.messages import short_repr
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException
from torchbay.selection.backend import Backend
from torchbay.selection.device import set_up
from torchbay.selection.grammar import parse_request
from torchbay.selection.placement import Meaning, Placement, auto_meaning


class _Steps:
    """Counts optimizer steps, and ends the script at the limit as ``sys.exit(0)`` would."""

    def __init__(self, limit: int | None) -> None:
        self.count = 0
        self._limit = limit
        self._outermost: Optimizer | None = None

    @property
    def has_stopped(self) -> bool:
        return self._limit is not None and self.count >= self._limit

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        ):
            yield

    def _before(self, optimizer: Optimizer, *call: object) -> None:
        self._outermost = self._outermost or optimizer  # One that it wraps makes no further step.

    def _after(self, optimizer: Optimizer, *call: object) -> None:
        if optimizer is self._outermost:
            self._outermost = None
            self.count += 1
            if self.has_stopped:
                raise SystemExit(0)


def run_here(job: Job, placement: Placement, device: torch.device) -> Findings:
    hooks = Backend(placement.name, placement.accelerator).hooks
    steps, mode = _Steps(job.steps), None
    _set_import_path(job)
    with set_up(hooks, device) as own:
        with contextlib.ExitStack() as around:
            around.enter_context(auto_meaning(_meaning(job, placement)))
            # Only on demand, because a compiled optimizer would have to trace the hooks.
            if job.steps or job.tolerance:
                around.enter_context(steps.counting())
            if job.tolerance:
                from torchbay.testing.comparison import ComparingMode

                around.enter_context(mode := ComparingMode(job.tolerance))
            status = _execute(job)
        if not status:
            own.synchronize()
    operators = None
    if mode is not None:
        operators = Operators.of(mode.comparison, was_used=device.type in mode.device_types)
    return Findings(
        devices=(str(device),),
        script_status=status,
        steps=steps.count if job.steps or job.tolerance else None,
        was_stopped=steps.has_stopped,
        operators=operators,
    )


def _meaning(job: Job, placement: Placement) -> Meaning:
    name, has_index, index = job.name.partition(":")
    return Meaning(
        name=name.strip() if job.params else placement.name,
        spec=job.accelerator if isinstance(job.accelerator, Spec) else None,
        devices=parse_request(f"[{index}]" if has_index else job.request).devices,
    )


def _set_import_path(job: Job) -> None:
    """Let imports find what they would under ``python``."""
    folder = Path.cwd() if job.is_module else Path(job.script).resolve().parent
    sys.path.insert(0, str(folder))
    package = job.script.partition(".")[0]
    if job.is_module and not (package and importlib.util.find_spec(package)):
        raise MisconfigurationException(
            f"There is no module {short_repr(job.script)}. After -m, give a name that can be "
            "imported from this folder, without '.py'."
        )


def _execute(job: Job) -> int:
    """The status with which ``python`` would exit."""
    sys.argv = [job.script, *job.arguments]
    try:
        if job.is_module:
            runpy.run_module(job.script, run_name="__main__", alter_sys=True)
        else:
            # Absolute, as under `python`, so that `__file__` outlasts a change of folder.
            runpy.run_path(str(Path(job.script).absolute()), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - it is shown, as `python` would
        _show(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _show(error: BaseException) -> None:
    trace = error.__traceback__
    for frame, _ in traceback.walk_tb(trace):
        if trace and frame.f_globals.get("__name__") in (__name__, runpy.__name__):
            trace = trace.tb_next
        else:
            break
    sys.excepthook(type(error), error.with_traceback(trace), trace)
