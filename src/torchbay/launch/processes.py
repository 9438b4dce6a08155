"""Starting worker processes on this machine, and leaving none behind.

They are new interpreters that never import the user's script, so no main guard is needed and a
notebook works. torchrun runs the script again, and ``torch.multiprocessing.spawn`` imports it.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from typing_extensions import Self

from torchbay.accelerators.vendor import provider_of
from torchbay.errors import MisconfigurationException, WorkerError
from torchbay.launch import arrival, module_state, pickling
from torchbay.launch.child import Child, Failure, WorkerArgs
from torchbay.launch.config import LaunchConfig
from torchbay.launch.left_behind import warn_of_modes
from torchbay.launch.memory import open_arena
from torchbay.launch.output import OutputSink
from torchbay.launch.patches import Patches
from torchbay.launch.relay import CallerEnd
from torchbay.launch.sources import own_sources
from torchbay.launch.termination import DeferredTermination

R = TypeVar("R")

#: Set in the workers of a Jupyter kernel, whose standard error is shown but is no terminal.
NOTEBOOK = "TORCHBAY_NOTEBOOK"

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from torchbay.launch.child import main; main(int(sys.argv[2]))"
)
_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.3
_TEARDOWN_SECONDS = 2.0
_SHUTDOWN_SECONDS = 15.0
_EXIT_SECONDS = 60.0


class ProcessInUseError(MisconfigurationException):
    """A run that would work in a new process cannot follow the earlier runs of this one."""


def run_processes(
    config: LaunchConfig, task: Callable[[Child], R], environments: Sequence[Mapping[str, str]]
) -> list[R]:
    """Run `task` in a new process for each environment, and return the results by rank."""
    provider = provider_of(config.devices[0].type)
    imports = [provider] if provider else []
    with DeferredTermination() as termination, Pool(environments, imports) as pool:
        # The backend goes first: its import may create the kind of device that the rest names.
        pool.send("The run's backend, function or data", task, first=config.backend)
        pool.wait(lambda: termination.is_requested)
        if termination.is_requested:
            pool.terminate(config.grace_seconds)
        else:
            pool.join(_EXIT_SECONDS)
    return pool.results()


class Pool:
    """Workers, which start when they are sent their first task and are gone after `close`."""

    def __init__(
        self,
        environments: Sequence[Mapping[str, str]],
        imports: Sequence[str],
        *,
        is_server: bool = False,
    ) -> None:
        if os.name != "posix":
            raise MisconfigurationException(
                f"Starting {len(environments)} worker(s) needs Linux or macOS. "
                "Use one device, or start the script with torchrun."
            )
        self._environments, self._imports, self._is_server = environments, imports, is_server
        self._workers: list[_Worker] = []
        self._output = OutputSink()
        self._resources = contextlib.ExitStack()
        self._arena = self._resources.enter_context(open_arena())
        self._answers = module_state.Answers(self._arena, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def send(self, what: str, task: Callable[[Child], object], first: object = None) -> None:
        is_first = not self._workers
        if is_first:
            self._start()  # They import torch meanwhile.
        try:
            patches = Patches()
            if is_first:
                warn_of_modes()
                # A server's first task makes the imports, after which its modules' patches exist.
                patches = Patches.current([] if self._is_server else own_sources())
            contents = first, task, self._imports, patches
            message, self._answers = arrival.prepare(what, *contents, self._arena)
        except BaseException:
            for worker in self._workers if is_first else ():
                worker.kill()  # It has nothing to clean up.
            raise
        self._post(pickle.dumps(message))

    def _post(self, packed: bytes) -> None:
        for worker in self._workers:
            if packed:
                worker.result = None
            with contextlib.suppress(ConnectionError):  # It has died, which `poll_outcome` reports.
                worker.channel.send_bytes(packed)

    def wait(self, should_stop: Callable[[], bool]) -> bool:
        """Whether all have returned before `should_stop`. A failure raises `WorkerError`."""
        self._poll_until(lambda: not self._pending or bool(self._failures) or should_stop())
        if self._failures and not should_stop():
            # The true cause may be heard second.
            self._poll_until(lambda: not self._pending, _SETTLE_SECONDS)
            raise self._error()
        return not self._pending and not self._failures

    def terminate(self, grace: float) -> None:
        """Pass SIGTERM on, and raise if a worker fails at what it does about that."""
        for worker in self._workers:
            worker.process.send_signal(signal.SIGTERM)
        self._poll_until(lambda: not self._pending or self._has_failed, grace)
        if self._has_failed:
            self._poll_until(lambda: not self._pending, _SETTLE_SECONDS)
        if self._has_failed:
            raise self._error()
        if late := [worker.rank for worker in self._pending]:
            logging.getLogger("torchbay").warning(
                "Killing the workers of rank %s, which still run %g seconds after SIGTERM.",
                late,
                grace,
            )
        else:
            self.join(grace)

    def join(self, seconds: float) -> None:
        self._poll_until(lambda: all(each.has_ended for each in self._workers), seconds, 0.005)

    # Any: only the task knows what it returns.
    def results(self) -> list[Any]:
        return [pickling.load(each.result).values[0] for each in self._workers if each.result]

    def close(self) -> None:
        with self._resources:
            try:
                if self._is_server and not self._pending and not self._failures:
                    self._post(b"")  # No more tasks: it exits in good order.
                    self.join(_SHUTDOWN_SECONDS)
                for worker in self._workers:
                    worker.process.send_signal(signal.SIGINT)
                self.join(_TEARDOWN_SECONDS)
            finally:
                for worker in self._workers:
                    worker.kill()

    def _start(self) -> None:
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="torchbay-"))
        lifeline, held = os.pipe()
        for descriptor in (lifeline, held):
            self._resources.callback(os.close, descriptor)
        for rank, environment in enumerate(self._environments):
            relay, theirs = socket.socketpair()
            self._resources.enter_context(relay)
            with theirs:
                descriptors = lifeline, theirs.fileno(), self._arena.fileno()
                args = WorkerArgs(rank, folder, sys.argv, *descriptors, self._is_server)
                self._workers.append(_Worker(args, environment, CallerEnd(relay)))

    @property
    def _pending(self) -> list[_Worker]:
        return [each for each in self._workers if each.result is None and each.failure is None]

    @property
    def _failures(self) -> list[Failure]:
        """The earliest first."""
        failures = (each.failure for each in self._workers if each.failure)
        return sorted(failures, key=lambda failure: failure.time)

    @property
    def _has_failed(self) -> bool:
        """A worker that ends on SIGTERM makes its peers raise, which is no failure."""
        return bool(self._failures) and not self._failures[0].is_termination

    def _error(self) -> WorkerError:
        error = self._failures[0].as_error()
        if finished := [each.rank for each in self._workers if each.result is not None]:
            error.args = (f"{error}\n\nRanks that had returned by then: {finished}",)
        return error

    def _poll_until(
        self, is_done: Callable[[], bool], seconds: float = math.inf, pause: float = _POLL_SECONDS
    ) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            relays = [each.relay.socket for each in self._workers if each.relay.is_open]
            channels = [each.channel for each in self._pending]
            multiprocessing.connection.wait([*relays, *channels], pause)
            for worker in self._pending:
                worker.poll_outcome()
            self._serve()
        self._serve()

    def _serve(self) -> None:
        for worker in self._workers:
            for message in worker.relay.messages() if worker.relay.is_open else ():
                if isinstance(message, module_state.Question):
                    worker.relay.answer(self._answers.to(message))
                else:
                    self._output.show(message, worker.rank)


class _Worker:
    def __init__(self, args: WorkerArgs, environment: Mapping[str, str], relay: CallerEnd) -> None:
        self.rank, self.relay = args.rank, relay
        self.result: pickling.Payload | None = None
        self.failure: Failure | None = None
        self.channel, theirs = multiprocessing.Pipe()
        with theirs:
            paths = json.dumps([str(each) for each in sys.path])
            flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
            notebook = (
                {NOTEBOOK: "1"} if type(sys.stderr).__module__.startswith("ipykernel") else {}
            )
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, paths, str(theirs.fileno())],
                env={**os.environ, **notebook, **environment},
                pass_fds=[theirs.fileno(), args.lifeline, args.relay, args.arena],
                start_new_session=True,  # Its loader workers can then be ended with it.
            )
        with contextlib.suppress(ConnectionError):  # It has died, which `poll_outcome` reports.
            self.channel.send(args)

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def poll_outcome(self) -> None:
        # The status matters too: the channel stays open while any child of the worker lives.
        has_ended = self.has_ended
        try:
            if self.channel.poll():
                outcome = self.channel.recv()
                if isinstance(outcome, Failure):
                    self.failure = outcome
                else:
                    self.result = outcome
                return
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_SETTLE_SECONDS)
            has_ended = self.has_ended
        if has_ended:
            status = self.process.returncode
            is_termination = status == -signal.SIGTERM
            self.failure = Failure(self.rank, _cause_of_death(status), 0.0, is_termination)

    def kill(self) -> None:
        if not self.channel.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.channel.close()
            self.relay.is_open = False
            self.failure = self.failure or Failure(self.rank, "was ended.")


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it returned."
    names = {each.value: each.name for each in signal.Signals}
    hint = " The system may have run out of memory." if -status == signal.SIGKILL else ""
    return f"was killed by {names.get(-status, f'signal {-status}')}.{hint}"
