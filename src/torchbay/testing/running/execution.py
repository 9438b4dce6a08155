"""Running one check in a child process, so that a crash or a hang ends only that process."""

import contextlib
import functools
import gc
import importlib
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from torchbay.testing.checks import collectives, opinfo
from torchbay.testing.checks.outcomes import (
    REMEDIES,
    CheckFailedError,
    Fault,
    FaultsError,
    NotApplicableError,
    Observations,
    Outcome,
)
from torchbay.testing.checks.subject import Subject, is_working, one_thread
from torchbay.testing.checks.table import check_named
from torchbay.testing.checks.tracker import Tracker, read_crash
from torchbay.testing.report import Cell
from torchbay.testing.running.target import Target

#: The time that a child gets for its imports, which are no part of any check.
_START_SECONDS = 300.0
#: These add kernels by themselves, as for torch's compiler or for a device of an earlier test.
_KERNEL_SOURCES = ("torch.", "torchbay.")
_CRASH_REMEDY = "Run the reproduction under a debugger, and look for an access out of bounds."
_HANG_REMEDY = "Look for a wait that never ends. If the device is only slow, raise the timeout."


@attrs.frozen
class _Request:
    check: str
    tolerance: float
    timeout: float
    is_quick: bool
    folder: Path
    fatal: Mapping[str, Fault]
    #: Those that the report has already.
    warnings: tuple[str, ...]


class Executor:
    """Keeps one child for all checks, and starts another only when that one has ended.

    After a failure it tries the device, because on some a kernel's fault makes every later call
    fail. A check whose workers cannot run is tried once more from a new child, because on some
    hardware only one process can hold a device. An operator is not called again once it has ended
    the child on ordinary input.
    """

    def __init__(self, target: Target, tolerance: float, timeout: float, is_quick: bool) -> None:
        self._target, self._tolerance, self._timeout = target, tolerance, timeout
        self._is_quick = is_quick
        self._warnings: list[str] = []
        self._child: ChildProcess | None = None
        self._prepared: set[Callable[[], object]] = set()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._fatal: dict[str, Fault] = {}
        self._crashed: set[str] = set()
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
        request = _Request(
            check,
            self._tolerance,
            self._timeout,
            self._is_quick,
            folder,
            dict(self._fatal),
            tuple(self._warnings),
        )
        if self.why_in_process or check_named(check).needs_registry:
            outcome = self._run_in_process(request)
        else:
            is_used = self._child is not None
            if (outcome := self._run_in_child(request)).needs_new_process and is_used:
                self._end_child()
                outcome = self._run_in_child(request)
            # A skipped ability has swallowed an error.
            if outcome.status == "failed" or (
                outcome.status == "skipped" and outcome.seen.device_type
            ):
                self._end_ruined_child(request)
        self._warnings += outcome.seen.warnings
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
        was_settled = collectives.is_settled(request.check, request.folder)
        limit, started = _START_SECONDS, time.perf_counter()
        try:
            if self._child is None:
                self._child = ChildProcess()
                start = functools.partial(_start, self._target.imports, load)
                kernels = self._child.call(start, timeout=limit)
                if _vendor_kernels() - kernels:
                    loaded = [name for name in sys.modules if name.startswith(_KERNEL_SOURCES)]
                    kernels = self._child.call(functools.partial(_catch_up, loaded), timeout=limit)
                if lacking := _vendor_kernels() - kernels:  # It would judge another device.
                    self.why_in_process = f"a new process lacks its kernel for {min(lacking)}"
                    self._end_child()
                    return self._run_in_process(request)
            for prepare in _preparations(request.check):
                if prepare not in self._prepared:  # A call costs as much as a small check.
                    self._child.call(prepare, timeout=limit)
                    self._prepared.add(prepare)
            limit, started = request.timeout, time.perf_counter()
            return self._child.call(functools.partial(_execute, request, load), timeout=limit)
        except TimeoutError:
            cause, remedy = f"exceeded the time limit of {limit:g} s", _HANG_REMEDY
        except WorkerError as error:
            said = str(error).partition("\n")[0].removeprefix("The worker of rank 0 ")
            cause = said.partition(". ")[0].rstrip(".").removesuffix(" before it returned")
            remedy = _CRASH_REMEDY
        seconds = time.perf_counter() - started
        self._end_child()
        if not was_settled and collectives.is_settled(request.check, request.folder):
            return self._run_in_child(request)
        crash = read_crash(request.folder, cause, remedy)
        if operator := crash.fault.operator:
            is_plain = crash.cells == [Cell("float32", "plain", passed=False)]
            # Not after one unusual call, or the models could never be judged.
            if not crash.is_unusual or (is_plain and operator in self._crashed):
                self._fatal[operator] = crash.fault
            self._crashed.add(operator)
        seen = Observations(cells=crash.cells)
        return Outcome("failed", faults=(crash.fault,), seen=seen, seconds=seconds)

    def _end_ruined_child(self, request: _Request) -> None:
        probe = functools.partial(_can_go_on, request, functools.partial(unpack, self._packed))
        with contextlib.suppress(TimeoutError, WorkerError):
            if self._child is None or self._child.call(probe, timeout=request.timeout):
                return
        self._end_child()

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
            self._prepared.clear()


def opinfo_names() -> list[str]:
    with ChildProcess() as child:
        return child.call(opinfo.names, timeout=_START_SECONDS)


def _start(imports: Sequence[str], load: Callable[[], object]) -> set[str]:
    os.dup2(2, 1)  # Standard output is the report's.
    for module in imports:
        importlib.import_module(module)
    load()
    return _vendor_kernels()


def _catch_up(modules: Sequence[str]) -> set[str]:
    for module in modules:
        with contextlib.suppress(ImportError):  # Some are made by others, and have no file.
            importlib.import_module(module)
    return _vendor_kernels()


def _preparations(check: str) -> Iterator[Callable[[], object]]:
    """The imports that take seconds. They come first, so as not to count against the time limit."""
    if check == "hook_order" or check_named(check).group != "contract":
        yield _import_compiler
    if check.startswith(opinfo.PREFIX):
        yield opinfo.names


def _import_compiler() -> None:
    gc.disable()  # It makes a great many objects that never die.
    importlib.import_module("torch._dynamo")  # Optimizers and dispatch modes load it.
    gc.freeze()
    gc.enable()


def _vendor_kernels() -> set[str]:
    """The operators that have kernels for a device added to torch."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key  # noqa: SLF001 - no public way
    return {*registered("PrivateUse1"), *registered("AutogradPrivateUse1")}


def _execute(
    request: _Request,
    load: Callable[[], Callable[[], Backend]],
    registry: Registry[Accelerator] | None = None,
) -> Outcome:
    start = time.perf_counter()
    # An operator's check does this itself, except while it is timed.
    is_small = check_named(request.check).group in ("runtime", "models")
    threads = one_thread() if is_small else contextlib.nullcontext()
    with threads, _subject(request, load, registry) as subject:
        outcome = _outcome(request.check, subject)
    return attrs.evolve(outcome, seen=subject.seen, seconds=time.perf_counter() - start)


def _can_go_on(request: _Request, load: Callable[[], Callable[[], Backend]]) -> bool:
    with _subject(request, load, None) as subject:
        try:
            wait = subject.waiter(backend := subject.backend())
            return subject.run(lambda worker: is_working(worker.device, wait), backend=backend)
        except Exception:  # noqa: BLE001 - any error is the answer
            return False


@contextlib.contextmanager
def _subject(
    request: _Request,
    load: Callable[[], Callable[[], Backend]],
    registry: Registry[Accelerator] | None,
) -> Iterator[Subject]:
    with (
        contextlib.closing(Tracker(request.folder, request.fatal)) as tracker,
        warnings.catch_warnings(record=True) as caught,
    ):
        for known in request.warnings:  # As a filter, so that it holds in other ranks too.
            warnings.filterwarnings("ignore", re.escape(known))
        subject = Subject(
            backend=functools.partial(_backend, functools.cache(load)),
            tolerance=request.tolerance,
            timeout=request.timeout,
            folder=request.folder,
            tracker=tracker,
            registry=registry,
            is_quick=request.is_quick,
        )
        yield subject
    subject.seen.warnings = list(dict.fromkeys(str(each.message) for each in caught))


def _backend(load: Callable[[], Callable[[], Backend]]) -> Backend:
    return load()()


def _outcome(check: str, subject: Subject) -> Outcome:
    try:
        return Outcome("passed", check_named(check).run(subject))
    except NotApplicableError as reason:
        return Outcome("skipped", str(reason))
    except ProcessInUseError as error:
        return Outcome("skipped", f"it needs its own process. {error}", needs_new_process=True)
    except FaultsError as error:
        return Outcome("failed", faults=error.faults)
    except CheckFailedError as error:
        fault = Fault.of_error(error, str(error)) if error.__cause__ else Fault(None, str(error))
        return Outcome("failed", faults=(fault,))
    except TorchbayError as error:
        is_refusal = isinstance(error, MisconfigurationException)
        is_launch = isinstance(error, WorkerError) or (is_refusal and check == "gradient_sync")
        # A worker's error does not say which of its calls failed, so it is no shared cause.
        is_crash = isinstance(error, WorkerError)
        fault = (
            Fault(None, str(error), kind="crash") if is_crash else Fault.of_error(error, str(error))
        )
        return Outcome("failed", faults=(fault,), needs_new_process=is_launch)
    except Exception as error:  # noqa: BLE001 - reporting a backend's errors is the kit's job
        fault = Fault.of_error(error, describe_error(error))
        if isinstance(error, NotImplementedError) and (missing := subject.tracker.missing):
            fault = Fault(missing, f"{missing} is missing", "", "missing", REMEDIES["missing"])
        return Outcome("failed", faults=(fault,))
