"""Running one check in a child process, so that a crash or a hang ends only that process."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs
import torch

from torchbay.core.messages import describe_error
from torchbay.core.registry import Registry
from torchbay.distributed.serialization import pack, unpack
from torchbay.errors import MisconfigurationException, TorchbayError, WorkerError
from torchbay.launch.processes import ProcessInUseError
from torchbay.launch.server import ChildProcess
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend
from torchbay.testing.checks import opinfo
from torchbay.testing.checks.subject import Subject
from torchbay.testing.checks.table import check_named
from torchbay.testing.checks.tracker import Tracker, read_crash
from torchbay.testing.report import (
    CheckFailedError,
    Fault,
    NotApplicableError,
    OperatorError,
    Outcome,
)
from torchbay.testing.running.target import Target

#: The time that a child gets for its imports, which are no part of any check.
_START_SECONDS = 300.0


@attrs.frozen
class _Request:
    check: str
    tolerance: float
    timeout: float
    folder: Path
    fatal: Mapping[str, Fault]


class Executor:
    """Keeps one child for all checks, and starts another only when that one has ended."""

    def __init__(self, target: Target, tolerance: float, timeout: float) -> None:
        self._target, self._tolerance, self._timeout = target, tolerance, timeout
        self._child: ChildProcess | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._fatal: dict[str, Fault] = {}
        #: Why the checks have to run in this process, if they do.
        self.why_in_process: str | None = None
        try:
            self._packed = pack("The backend", target.build)
        except MisconfigurationException:
            self.why_in_process = "the backend does not pickle"
        if os.name != "posix":
            self.why_in_process = "a child process needs Linux or macOS"

    def run(self, check: str) -> Outcome:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="torchbay-")
        folder = Path(self._folder.name)
        request = _Request(check, self._tolerance, self._timeout, folder, dict(self._fatal))
        if self.why_in_process or check_named(check).needs_registry:
            return self._run_in_process(request)
        is_used = self._child is not None
        if (outcome := self._run_in_child(request)).needs_new_process and is_used:
            self._end_child()
            return self._run_in_child(request)
        return outcome

    def close(self) -> None:
        self._end_child()
        if self._folder:
            self._folder.cleanup()
            self._folder = None

    def _run_in_process(self, request: _Request) -> Outcome:
        return _execute(request, lambda: self._target.build, self._target.registry)

    def _run_in_child(self, request: _Request) -> Outcome:
        load = functools.partial(unpack, self._packed)
        Tracker(request.folder, {}).close()  # Clears what an earlier check left.
        limit = _START_SECONDS
        try:
            if self._child is None:
                self._child = ChildProcess()
                start = functools.partial(_start, self._target.imports, load)
                kernels = self._child.call(start, timeout=limit)
                if lacking := _vendor_kernels() - kernels:  # It would judge another device.
                    self.why_in_process = f"a new process lacks its kernel for {min(lacking)}"
                    self._end_child()
                    return self._run_in_process(request)
            self._child.call(functools.partial(_preload, request.check), timeout=limit)
            limit = request.timeout
            return self._child.call(functools.partial(_execute, request, load), timeout=limit)
        except TimeoutError:
            cause = f"exceeded the time limit of {limit:g} s"
        except WorkerError as error:
            said = str(error).partition("\n")[0].removeprefix("The worker of rank 0 ")
            cause = said.partition(". ")[0].rstrip(".").removesuffix(" before it returned")
        self._end_child()
        crash = read_crash(request.folder, cause)
        if crash.fault.operator and not crash.is_unusual:  # Or the models could never be judged.
            self._fatal[crash.fault.operator] = crash.fault
        return Outcome("failed", faults=(crash.fault,))

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def opinfo_names() -> list[str]:
    with ChildProcess() as child:
        return child.call(opinfo.names, timeout=_START_SECONDS)


def _start(imports: Sequence[str], load: Callable[[], object]) -> set[str]:
    os.dup2(2, 1)  # Standard output is the report's.
    for module in imports:
        importlib.import_module(module)
    load()
    return _vendor_kernels()


def _preload(check: str) -> None:
    """Make the imports that take seconds, so that they do not count against the time limit."""
    if check == "hook_order" or check_named(check).group != "contract":
        importlib.import_module("torch._dynamo")  # Optimizers and dispatch modes load it.
    if check.startswith(opinfo.PREFIX):
        opinfo.names()


def _vendor_kernels() -> set[str]:
    """The operators that have kernels for a device added to torch."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key  # noqa: SLF001 - no public way
    return {*registered("PrivateUse1"), *registered("AutogradPrivateUse1")}


def _execute(
    request: _Request,
    load: Callable[[], Callable[[], Backend]],
    registry: Registry[Accelerator] | None = None,
) -> Outcome:
    with contextlib.closing(Tracker(request.folder, request.fatal)) as tracker:
        subject = Subject(
            backend=functools.partial(_backend, functools.cache(load)),
            tolerance=request.tolerance,
            timeout=request.timeout,
            folder=request.folder,
            tracker=tracker,
            registry=registry,
        )
        return attrs.evolve(_outcome(request.check, subject), coverage=subject.coverage)


def _backend(load: Callable[[], Callable[[], Backend]]) -> Backend:
    return load()()


def _outcome(check: str, subject: Subject) -> Outcome:
    try:
        return Outcome("passed", check_named(check).run(subject))
    except NotApplicableError as reason:
        return Outcome("skipped", str(reason))
    except ProcessInUseError as error:
        return Outcome("skipped", f"it needs its own process. {error}", needs_new_process=True)
    except OperatorError as error:
        return Outcome("failed", faults=error.faults)
    except NotImplementedError as error:
        missing = subject.tracker.missing
        detail = f"{missing} is missing" if missing else describe_error(error)
        return Outcome("failed", faults=(Fault(missing, detail),))
    except (CheckFailedError, TorchbayError) as error:
        is_refusal = isinstance(error, MisconfigurationException)
        is_launch = isinstance(error, WorkerError) or (is_refusal and check == "gradient_sync")
        return Outcome("failed", faults=(Fault(None, str(error)),), needs_new_process=is_launch)
    except Exception as error:  # noqa: BLE001 - reporting a backend's errors is the kit's job
        return Outcome("failed", faults=(Fault(None, describe_error(error)),))
