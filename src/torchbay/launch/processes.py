"""Starting worker processes on this machine, and leaving none behind.

They are new interpreters that never import the user's script, so no main guard is needed and a
notebook works. torch's launchers import it again, and their workers outlive a killed parent.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from torchbay.accelerators.vendor import provider_of
from torchbay.distributed.serialization import pack, unpack
from torchbay.errors import MisconfigurationException
from torchbay.launch.child import Failure, WorkerArgs
from torchbay.launch.config import LaunchConfig
from torchbay.launch.termination import DeferredTermination

R = TypeVar("R")

Report: TypeAlias = Callable[[BaseException | Failure], None]

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from torchbay.launch.child import main; main(int(sys.argv[2]))"
)
_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.3
_TEARDOWN_SECONDS = 2.0
_EXIT_SECONDS = 60.0


class ProcessInUseError(MisconfigurationException):
    """A run that would work in a new process cannot follow the earlier runs of this one."""


def run_processes(
    config: LaunchConfig,
    task: Callable[[WorkerArgs, Report], R],
    environments: Sequence[Mapping[str, str]],
) -> list[R]:
    """Run `task` in a new process for each environment, and return the results by rank."""
    if os.name != "posix":
        raise MisconfigurationException(
            f"Starting {len(environments)} workers needs Linux or macOS. "
            "Use one device, or torchrun."
        )
    # The backend goes first: its import may create the kind of device that the rest names.
    packed = pack("The run's backend, function or data", config.backend, task)
    provider = provider_of(config.devices[0].type)
    children: list[_Child] = []
    with (
        DeferredTermination() as termination,
        tempfile.TemporaryDirectory(prefix="torchbay-") as folder,
    ):
        try:
            children.extend(_Child(*each) for each in enumerate(environments))
            for child in children:
                child.send(WorkerArgs(child.rank, folder, sys.argv, provider), packed)
            del packed
            _supervise(children, termination, config.grace_seconds)
        finally:
            _end(children)
    return [unpack(child.result or b"") for child in children]


class _Child:
    def __init__(self, rank: int, environment: Mapping[str, str]) -> None:
        self.rank = rank
        self.result: bytes | None = None
        self.failure: Failure | None = None
        self.channel, theirs = multiprocessing.Pipe()
        with theirs:
            paths = json.dumps([str(each) for each in sys.path])
            flags = [f"-W{option}" for option in sys.warnoptions]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, paths, str(theirs.fileno())],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Its loader workers can then be ended with it.
            )

    @property
    def is_pending(self) -> bool:
        return self.result is None and self.failure is None

    def send(self, args: WorkerArgs, packed: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # It has died, which `look` reports.
            self.channel.send(args)
            self.channel.send_bytes(packed)

    def look(self) -> None:
        # The status matters too: the channel stays open while any child of the worker lives.
        has_ended = self.process.poll() is not None
        try:
            if self.channel.poll():
                self.failure = self.channel.recv()
                self.result = None if self.failure else self.channel.recv_bytes()
                return
        except (EOFError, OSError):
            has_ended = _wait([self], _SETTLE_SECONDS)
        if has_ended:
            self.failure = Failure(self.rank, _cause_of_death(self.process.returncode))


def _supervise(children: list[_Child], termination: DeferredTermination, grace: float) -> None:
    deadline = None
    while pending := [child for child in children if child.is_pending]:
        multiprocessing.connection.wait([child.channel for child in pending], _POLL_SECONDS)
        for child in pending:
            child.look()
        if termination.is_requested:
            for child in children:
                child.process.send_signal(signal.SIGTERM)
            _wait(children, grace)
            return
        if deadline is None and any(child.failure for child in children):
            deadline = time.monotonic() + _SETTLE_SECONDS  # The true cause may be heard second.
        if deadline is not None and time.monotonic() > deadline:
            break
    if failures := [child.failure for child in children if child.failure]:
        error = min(failures, key=lambda failure: failure.time).as_error()
        if finished := [child.rank for child in children if child.result is not None]:
            error.args = (f"{error}\n\nRanks that had returned by then: {finished}",)
        raise error
    _wait(children, _EXIT_SECONDS)


def _end(children: list[_Child]) -> None:
    try:
        for child in children:
            child.process.send_signal(signal.SIGINT)
        _wait(children, _TEARDOWN_SECONDS)
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
            child.channel.close()


def _wait(children: list[_Child], seconds: float) -> bool:
    """Whether all ended in that time."""
    deadline = time.monotonic() + seconds
    while any(child.process.poll() is None for child in children):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it returned."
    names = {each.value: each.name for each in signal.Signals}
    hint = " The system may have run out of memory." if -status == signal.SIGKILL else ""
    return f"was killed by {names.get(-status, f'signal {-status}')}.{hint}"
