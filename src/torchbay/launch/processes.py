"""Starting worker processes on this machine, and leaving none behind.

They are new interpreters that never import the user's script, so no main guard is needed and a
notebook works. torchrun runs the script again, and ``torch.multiprocessing.spawn`` imports it.
"""

import contextlib
import json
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
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import psutil
from typing_extensions import Self

from torchbay.errors import MisconfigurationException
from torchbay.launch import pickling
from torchbay.launch.child import READY
from torchbay.launch.failures import Failure
from torchbay.launch.memory import open_arena
from torchbay.launch.module_state import Answers, Question
from torchbay.launch.output import Logged
from torchbay.launch.tasks import Run, Task, pack_task

#: How long to wait for more news after a failure, whose true cause may be heard second.
SETTLE_SECONDS = 0.3

_BOOTSTRAP = (
    "import json, sys; sys.path[:], *args = json.loads(sys.argv[1]); "
    "from torchbay.launch.child import main; main(*args)"
)
_POLL_SECONDS = 0.05
_MESSAGES_AT_ONCE = 64  # A worker that logs without end must not hold up the others.
_TEARDOWN_SECONDS = 2.0
_EXIT_SECONDS = 60.0


class ProcessInUseError(MisconfigurationException):
    """This process cannot start a run that is sound, because of its earlier runs or its system."""


class Pool:
    """Workers, which start when they are sent their first task and are gone after `close`.

    One thread at a time may use it.

    :param environments: By rank, the variables to add to this process's.
    """

    def __init__(self, environments: Mapping[int, Mapping[str, str]]) -> None:
        if os.name != "posix":
            raise ProcessInUseError(
                "Starting workers needs Linux or macOS. Use one device, or start the script with "
                "torchrun."
            )
        self._environments, self._awaits_tasks = environments, False
        self._workers: list[_Worker] = []
        self._resources = contextlib.ExitStack()
        self._arena = self._resources.enter_context(open_arena())
        self.folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="torchbay-"))
        self.answers = Answers(self._arena, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def send(self, task: Task, run: Run | None = None, *, is_bare: bool = False) -> None:
        """With `is_bare`, the workers get none of the script's patches and switches."""
        if is_first := not self._workers:  # They import torch while the task is packed.
            for rank, environment in self._environments.items():
                self._workers.append(_Worker(rank, environment, self.folder, self._arena.fileno()))
        message, self.answers = pack_task(
            task, run, self._arena, is_first=is_first, is_bare=is_bare
        )
        self._awaits_tasks = run is None
        for worker in self._workers:
            worker.result = None
            worker.send(message)

    @property
    def is_ready(self) -> bool:
        """Whether every worker has unpacked its task, and none has failed."""
        return all(each.is_ready and not each.failure for each in self._workers)

    @property
    def busy(self) -> list[int]:
        """The ranks that have neither returned nor failed."""
        return [each.rank for each in self._workers if each.is_busy]

    @property
    def returned(self) -> list[int]:
        return [each.rank for each in self._workers if each.result is not None]

    @property
    def failures(self) -> list[Failure]:
        return [each.failure for each in self._workers if each.failure]

    # Any: only the task knows what it returns.
    def results(self) -> list[Any]:
        return [pickling.load(each.result)[0] for each in self._workers if each.result]

    def wait(self, should_stop: Callable[[], bool]) -> None:
        """Until all have returned, or `should_stop`. A failure raises `WorkerError`."""
        self.poll_until(lambda: not self.busy or bool(self.failures) or should_stop())
        if self.failures and not should_stop():
            self.poll_until(lambda: not self.busy, SETTLE_SECONDS)
            raise min(self.failures, key=lambda each: each.time).as_error(self.busy, self.returned)

    def poll_until(
        self, is_done: Callable[[], bool], seconds: float = math.inf, pause: float = _POLL_SECONDS
    ) -> None:
        """Hear the workers, and answer them."""
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            channels = [each.channel for each in self._workers if not each.channel.closed]
            multiprocessing.connection.wait(channels, pause)
            for worker in self._workers:
                worker.poll(self.answers)

    def signal(self, number: int) -> None:
        for worker in self._workers:
            worker.process.send_signal(number)

    def disconnect(self) -> None:
        """Shut this process's connections to the workers, as its exit would. Any thread may.

        gloo keeps them open while anything refers to a group, as a traceback does, and a worker
        that waits in a collective hears nothing else.
        """
        theirs = set()
        for pid in (each.process.pid for each in self._workers):
            with contextlib.suppress(psutil.Error):  # It has ended.
                theirs |= {each.laddr for each in psutil.Process(pid).net_connections("tcp")}
        for each in psutil.Process().net_connections("tcp"):
            if each.raddr in theirs:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as own:
                    own.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Interrupt the workers, give them a moment for their teardown, and kill what is left."""
        try:
            for worker in self._workers:  # One that is not ready has nothing to clean up.
                worker.process.send_signal(signal.SIGINT if worker.is_ready else signal.SIGKILL)
            self._join(_TEARDOWN_SECONDS)
        finally:
            for worker in self._workers:
                worker.kill()

    def close(self) -> None:
        with self._resources:
            try:
                if self.is_ready and not self.busy:  # They may exit in good order.
                    for worker in self._workers if self._awaits_tasks else ():
                        worker.send(None)
                    self._join(_EXIT_SECONDS)
            finally:
                self.end()

    def _join(self, seconds: float) -> None:
        self.poll_until(lambda: all(each.has_ended for each in self._workers), seconds, 0.005)


class _Worker:
    def __init__(self, rank: int, environment: Mapping[str, str], folder: str, arena: int) -> None:
        self.rank, self.is_ready, self._is_killed = rank, False, False
        self.result: pickling.Payload | None = None
        self.failure: Failure | None = None
        self.channel, theirs = multiprocessing.Pipe()
        # New processes agree on the order of a set, so that what they import can be compared.
        seed = os.environ.get("PYTHONHASHSEED", "")
        environment = {**environment, "PYTHONHASHSEED": seed if seed.isdecimal() else "0"}
        flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
        with theirs:
            args = list(map(str, sys.path)), rank, folder, os.getpid(), theirs.fileno(), arena
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, json.dumps(args)],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno(), arena],
                start_new_session=True,  # Its loader workers can then be ended with it.
            )

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def is_busy(self) -> bool:
        return self.result is None and self.failure is None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has died, which `poll` reports.
            self.channel.send_bytes(pickle.dumps(message))

    def poll(self, answers: Answers) -> None:
        # The status matters too: the channel stays open while any child of the worker lives.
        has_ended = self.has_ended
        for _ in range(_MESSAGES_AT_ONCE):
            if (news := self._receive()) is None:
                if has_ended and self.is_busy:
                    self.failure = Failure.of_death(self.rank, self.process.returncode)
                return
            self._take(news, answers)

    def _receive(self) -> object:
        try:
            return self.channel.recv() if self.channel.poll() else None
        except (EOFError, OSError):
            self.channel.close()
            return None

    def _take(self, news: object, answers: Answers) -> None:
        match news:
            case Logged():
                news.handle()
            case Question():
                self.send(answers.to(news))
            case pickling.Payload():
                self.result = news
            case (Failure() as failure, None):
                self.failure = failure
            case (Failure() as failure, pickling.Payload() as packed):
                self.failure = failure
                # An exception's class may not take its own arguments back. The text remains.
                with contextlib.suppress(Exception):
                    self.failure = attrs.evolve(failure, cause=pickling.load(packed)[0])
            case _:
                self.is_ready = news == READY

    def kill(self) -> None:
        if not self._is_killed:  # Only once, as the group's id may be used again.
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.channel.close()
