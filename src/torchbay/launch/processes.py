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

import attrs
import psutil
import torch
from typing_extensions import Self

from torchbay.accelerators.vendor import provider_of, vendor_kind
from torchbay.errors import MisconfigurationException, TorchbayError
from torchbay.launch import module_state, pickling
from torchbay.launch.arrival import TaskMessage
from torchbay.launch.child import READY, Child, WorkerArgs
from torchbay.launch.config import LaunchConfig
from torchbay.launch.failures import Failure
from torchbay.launch.memory import open_arena
from torchbay.launch.output import Logged, OutputSetup
from torchbay.launch.patches import Patches
from torchbay.launch.refusals import NotSentError
from torchbay.launch.sources import own_sources
from torchbay.launch.switches import TorchSettings
from torchbay.launch.termination import DeferredTermination

R = TypeVar("R")

#: Set in the workers of a Jupyter kernel, whose standard error is shown but is no terminal.
NOTEBOOK = "TORCHBAY_NOTEBOOK"
#: How long to wait for more news after a failure, whose true cause may be heard second.
SETTLE_SECONDS = 0.3
EXIT_SECONDS = 60.0

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from torchbay.launch.child import main; main(int(sys.argv[2]))"
)
_POLL_SECONDS = 0.05
_MESSAGES_AT_ONCE = 64  # A worker that logs without end must not hold up the others.
_TEARDOWN_SECONDS = 2.0
_SHUTDOWN_SECONDS = 15.0


class ProcessInUseError(MisconfigurationException):
    """This process cannot start a run that is sound, because of its earlier runs or its system."""


def run_processes(
    config: LaunchConfig,
    task: Callable[[Child], R],
    count: int,
    device_of: Callable[[int], torch.device],
) -> list[R]:
    """Run `task` in `count` new processes, for a runtime in which this one cannot take part.

    Each first calls `device_of` with its number, and then unpacks its tensors onto that device.
    """
    notebook = {NOTEBOOK: "1"} if type(sys.stderr).__module__.startswith("ipykernel") else {}
    with DeferredTermination() as termination, Pool(dict.fromkeys(range(count), notebook)) as pool:
        pool.send_run(config, task, device_of)
        pool.wait(lambda: termination.is_requested)
        if termination.is_requested:
            pool.signal(signal.SIGTERM)
            pool.wait_after_sigterm(config.grace_seconds)
        else:
            pool.join(EXIT_SECONDS)
    return pool.results()


class Pool:
    """Workers, which start when they are sent their first task and are gone after `close`.

    One thread at a time may use it.

    :param environments: By rank, the variables to add to this process's.
    """

    def __init__(
        self,
        environments: Mapping[int, Mapping[str, str]],
        imports: Sequence[str] = (),
        *,
        is_server: bool = False,
    ) -> None:
        if os.name != "posix":
            raise ProcessInUseError(
                "Starting workers needs Linux or macOS. Use one device, or start the script with "
                "torchrun."
            )
        self._environments, self._imports, self._is_server = environments, imports, is_server
        self._workers: list[_Worker] = []
        self._resources = contextlib.ExitStack()
        self._arena = self._resources.enter_context(open_arena())
        self.folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="torchbay-"))
        self.answers = module_state.Answers(self._arena, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def send_run(
        self,
        config: LaunchConfig,
        task: Callable[[Child], object],
        device_of: Callable[[int], torch.device],
        probe: module_state.Probe | None = None,
    ) -> None:
        """With a `probe`, this process is going to be rank 0."""
        self._start()
        what, provider = "The run's backend, function or data", provider_of(config.devices[0].type)
        self._imports = [provider] if provider else []
        # The backend goes first: its import may create the kind of device that the rest names.
        placement = pickling.pack(what, (config.backend, device_of), self._arena)
        message = self._message(
            what, task, TorchSettings.current(), Patches.current(own_sources()), probe
        )
        for module in message.sources if probe else ():
            self.answers.note(module)
        provider = provider or message.provider
        self._post(pickle.dumps(attrs.evolve(message, placement=placement, provider=provider)))

    def send_call(self, task: Callable[[Child], object], *, is_bare: bool = False) -> None:
        """With `is_bare`, the workers get none of this process's settings."""
        is_first = not self._workers
        if is_first:
            self._start()
        # The first task makes the imports, after which the patches of its modules exist.
        patches = Patches.current([]) if is_first and not is_bare else Patches()
        settings = TorchSettings({}) if is_bare else TorchSettings.current()
        self._post(pickle.dumps(self._message("The function", task, settings, patches)))

    def _message(
        self,
        what: str,
        task: object,
        settings: TorchSettings,
        patches: Patches,
        probe: module_state.Probe | None = None,
    ) -> TaskMessage:
        sources, packer = own_sources(), pickling.Packer(what, self._arena)
        packer.add(task)
        packer.add(settings)
        packer.add(shared := module_state.shared_with(packer, list(sources)))
        self.answers = module_state.Answers(self._arena, shared, probe)
        provider, output = provider_of(vendor_kind() or "cpu") or "", OutputSetup.current()
        return TaskMessage(self._imports, provider, sources, output, patches, None, packer.finish())

    def _post(self, packed: bytes) -> None:
        for worker in self._workers:
            if packed:
                worker.result = None
            worker.send(packed)

    @property
    def is_ready(self) -> bool:
        """Whether every worker has unpacked its task."""
        return all(each.is_ready for each in self._workers)

    @property
    def busy(self) -> list[int]:
        """The ranks that have neither returned nor failed."""
        return [each.rank for each in self._workers if each.is_busy]

    @property
    def returned(self) -> list[int]:
        return [each.rank for each in self._workers if each.result is not None]

    @property
    def failures(self) -> list[Failure]:
        """The earliest first."""
        failures = (each.failure for each in self._workers if each.failure)
        return sorted(failures, key=lambda failure: failure.time)

    def wait(self, should_stop: Callable[[], bool]) -> bool:
        """Whether all have returned before `should_stop`. A failure raises `WorkerError`."""
        self.poll_until(lambda: not self.busy or bool(self.failures) or should_stop())
        if self.failures and not should_stop():
            raise self._error()
        return not self.busy and not self.failures

    def wait_after_sigterm(self, grace: float) -> None:
        """Raise if a worker fails at what it does about the signal."""

        def has_failed() -> bool:  # A worker that ends on SIGTERM makes its peers raise.
            return bool(self.failures) and not self.failures[0].is_termination

        self.poll_until(lambda: not self.busy or has_failed(), grace)
        if has_failed():
            error = self._error()
            if has_failed():
                raise error
        if self.busy:
            logging.getLogger("torchbay").warning(
                "Killing the workers of rank %s, which still run %g seconds after SIGTERM.",
                self.busy,
                grace,
            )
        else:
            self.join(grace)

    def signal(self, number: int) -> None:
        for worker in self._workers:
            worker.process.send_signal(number)

    def disconnect(self) -> None:
        """Shut this process's connections to the workers, as its exit would. Any thread may.

        gloo keeps them open while anything refers to a group, as a traceback does, and a worker
        that waits in a collective hears nothing else.
        """
        theirs = set()
        for worker in self._workers:
            with contextlib.suppress(psutil.Error):  # It has ended.
                theirs |= {each.laddr for each in _connections(worker.process.pid)}
        for each in _connections(os.getpid()):
            if each.raddr in theirs:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as own:
                    own.shutdown(socket.SHUT_RDWR)

    def join(self, seconds: float) -> None:
        self.poll_until(lambda: all(each.has_ended for each in self._workers), seconds, 0.005)

    # Any: only the task knows what it returns.
    def results(self) -> list[Any]:
        return [pickling.load(each.result)[0] for each in self._workers if each.result]

    def end(self) -> None:
        """Interrupt the workers, give them a moment for their teardown, and kill what is left."""
        try:
            for worker in self._workers:
                if worker.is_ready:
                    worker.process.send_signal(signal.SIGINT)
                else:
                    worker.kill()  # It has nothing to clean up.
            self.join(_TEARDOWN_SECONDS)
        finally:
            for worker in self._workers:
                worker.kill()

    def close(self) -> None:
        with self._resources:
            try:
                if self._is_server and not self.busy and not self.failures:
                    self._post(b"")  # No more tasks: it exits in good order.
                    self.join(_SHUTDOWN_SECONDS)
            finally:
                self.end()

    def poll_until(
        self, is_done: Callable[[], bool], seconds: float = math.inf, pause: float = _POLL_SECONDS
    ) -> None:
        """Hear the workers, and answer them."""
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            channels = [each.channel for each in self._workers if each.is_connected]
            multiprocessing.connection.wait(channels, pause)
            for worker in self._workers:
                worker.poll(self.answers)

    def _start(self) -> None:
        """They import torch while the task is packed."""
        for rank, environment in self._environments.items():
            numbers = os.getpid(), self._arena.fileno()
            args = WorkerArgs(rank, self.folder, sys.argv, *numbers, self._is_server)
            self._workers.append(_Worker(args, environment))

    def _error(self) -> TorchbayError:
        self.poll_until(lambda: not self.busy, SETTLE_SECONDS)
        return self.failures[0].as_error(self.busy, self.returned)


# Any: psutil's record is private.
def _connections(pid: int) -> list[Any]:
    return list(psutil.Process(pid).net_connections("tcp"))


class _Worker:
    def __init__(self, args: WorkerArgs, environment: Mapping[str, str]) -> None:
        self.rank, self.is_ready, self.is_connected = args.rank, False, True
        self.result: pickling.Payload | None = None
        self.failure: Failure | None = None
        self.channel, theirs = multiprocessing.Pipe()
        # New processes agree on the order of a set, so that what they import can be compared.
        seed = os.environ.get("PYTHONHASHSEED", "")
        environment = {**environment, "PYTHONHASHSEED": seed if seed.isdecimal() else "0"}
        with theirs:
            paths = json.dumps([str(each) for each in sys.path])
            flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, paths, str(theirs.fileno())],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno(), args.arena],
                start_new_session=True,  # Its loader workers can then be ended with it.
            )
        self.send(pickle.dumps(args))

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def is_busy(self) -> bool:
        return self.result is None and self.failure is None

    def send(self, packed: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # It has died, which `poll` reports.
            self.channel.send_bytes(packed)

    def poll(self, answers: module_state.Answers) -> None:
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
            return self.channel.recv() if self.is_connected and self.channel.poll() else None
        except (EOFError, OSError):
            self.is_connected = False
            return None

    def _take(self, news: object, answers: module_state.Answers) -> None:
        match news:
            case Logged():
                news.handle()
            case module_state.Question():
                try:
                    self.send(pickle.dumps(answers.to(news)))
                except NotSentError as refusal:
                    self.send(pickle.dumps(refusal))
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
        if not self.channel.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.channel.close()
            self.is_connected = False
            if self.is_busy:
                self.failure = Failure(self.rank, "was ended.", math.inf)
