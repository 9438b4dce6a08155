"""The start and the end of a worker process. It must not load torch before it is watching."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import attrs

from torchbay.launch.failures import Failure
from torchbay.launch.refusals import NotSentError
from torchbay.launch.termination import raise_terminated

#: What a worker says once it has unpacked its task.
READY = "ready"


@attrs.frozen
class Child:
    """What a task is given."""

    rank: int
    #: A folder that the run's ranks share.
    folder: str
    #: Tells the caller of an error at once, ahead of any clean-up.
    report: Callable[[BaseException], None]


class Channel:
    """A worker's line to the caller, which its threads and the processes that it forks share."""

    def __init__(self, connection: Connection, lock_file: Path) -> None:
        self._connection = connection
        self._lock_file = os.open(lock_file, os.O_WRONLY | os.O_CREAT)
        self._new_thread_lock()
        os.register_at_fork(after_in_child=self._new_thread_lock)

    def tell(self, message: object) -> None:
        with self._locked():
            self._connection.send(message)

    def ask(self, message: object) -> object:
        with self._locked():
            self._connection.send(message)
            return self._connection.recv()

    def _new_thread_lock(self) -> None:
        self._thread_lock = threading.RLock()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if sys.platform == "win32":
            raise NotImplementedError("Workers are not started on Windows.")
        with self._thread_lock:
            os.lockf(self._lock_file, os.F_LOCK, 0)  # A process that dies gives it up.
            try:
                yield
            finally:
                os.lockf(self._lock_file, os.F_ULOCK, 0)


def main(rank: int, folder: str, caller: int, descriptor: int, arena: int) -> None:
    """`caller` is a process's id, and the last two are file descriptors."""
    for each in (descriptor, arena):
        os.set_inheritable(each, False)
    threading.Thread(target=_end_with, args=(caller, folder), daemon=True).start()
    signal.signal(signal.SIGTERM, raise_terminated)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    parent = Connection(descriptor)
    channel = Channel(parent, Path(folder, f"lock-{rank}"))
    reported: list[BaseException] = []

    def report(error: BaseException) -> None:
        if not reported:
            reported.append(error)
            # The parent is about to interrupt all workers, and this one must reach its teardown.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            failure = attrs.evolve(Failure.of(rank, error), cause=None)
            _flush()
            with contextlib.suppress(ConnectionError):  # The parent has gone.
                channel.tell((failure, _packed(error)))

    try:
        # Imports make a great many objects that never die, and scanning them slows the start.
        gc.disable()
        from torchbay.launch.pickling import pack
        from torchbay.launch.tasks import Receiver

        receiver, is_last = Receiver(rank, channel, arena), False
        while not is_last and (message := parent.recv()):
            task, is_last = receiver.unpack(message), bool(message.run)
            del message
            gc.freeze()
            gc.enable()
            channel.tell(READY)
            result = task(Child(rank, folder, report))
            _flush()
            channel.tell(pack("The worker's result", result))
    except BaseException as error:  # noqa: BLE001 - it is sent to the parent, which raises it
        report(error)
        _flush()
        if os.getppid() != caller:  # Its death is the cause, and the folder is still there.
            _end_with(caller, folder)
        os._exit(1)  # An orderly exit could wait for ever on a collective.


def _packed(error: BaseException) -> object:
    """``None`` if it does not pickle, or came before the pickler had been imported."""
    pack = getattr(sys.modules.get("torchbay.launch.pickling"), "pack", None)
    with contextlib.suppress(NotSentError):
        return pack and pack("The error", error)
    return None


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # Its reader has gone, or it is closed.
            stream.flush()


def _end_with(caller: int, folder: str) -> None:
    # Not a pipe that closes with the parent, whose loader workers would hold that open.
    while os.getppid() == caller:
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process leads a group that holds only its own children.
