"""The start and the end of a worker process. It must not load torch before it is watching."""

import contextlib
import gc
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import attrs

from torchbay.core.messages import describe_error
from torchbay.errors import WorkerError
from torchbay.launch.relay import WorkerEnd
from torchbay.launch.termination import Terminated

if TYPE_CHECKING:
    import torch


@attrs.frozen
class WorkerArgs:
    """What a process is told first, ahead of its tasks."""

    rank: int
    folder: str
    argv: list[str]
    #: File descriptors: one that closes when the caller dies, the relay's, and the arena's.
    lifeline: int
    relay: int
    arena: int
    #: Whether it waits for further tasks after the first.
    is_server: bool


@attrs.frozen
class Child:
    """What a task is given."""

    rank: int
    #: A folder that the run's workers share.
    folder: str
    #: Tells the caller of an error at once, ahead of any clean-up.
    report: Callable[[BaseException], None]
    #: To be called with the worker's device, once that is set up.
    move_tensors_to: "Callable[[torch.device], None]"


@attrs.frozen
class Failure:
    rank: int | None
    #: To follow "rank 1".
    account: str
    #: When it happened. A death counts as earliest, because it makes peers raise.
    time: float = 0.0
    #: Whether it only did what SIGTERM asked.
    is_termination: bool = False

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        if isinstance(error, Terminated):
            return cls(rank, "was ended by SIGTERM", time.time(), is_termination=True)
        trace = "".join(traceback.format_exception(error))
        return cls(rank, f"raised {describe_error(error)}\n\n{trace}", time.time())

    def as_error(self) -> WorkerError:
        who = "A worker" if self.rank is None else f"The worker of rank {self.rank}"
        return WorkerError(f"{who} {self.account}".rstrip(), self.rank)


def main(descriptor: int) -> None:
    parent, caller = Connection(descriptor), os.getppid()
    try:
        args: WorkerArgs = parent.recv()
    except (EOFError, OSError):
        sys.exit(1)  # The parent has gone, so there is nobody to tell.
    for each in (descriptor, args.lifeline, args.arena):
        os.set_inheritable(each, False)
    threading.Thread(target=_end_with_parent, args=(args,), daemon=True).start()
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = args.argv
    reported: list[BaseException] = []

    def report(error: BaseException) -> None:
        if not reported:
            reported.append(error)
            # The parent is about to interrupt all workers, and this one must reach its teardown.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _flush()
            with contextlib.suppress(ConnectionError):  # The parent has gone.
                parent.send(Failure.of(args.rank, error))

    try:
        # Imports make a great many objects that never die, and scanning them slows the start.
        gc.disable()
        from torchbay.launch.arrival import Receiver
        from torchbay.launch.pickling import pack

        relay = WorkerEnd(args.relay, Path(args.folder, f"relay-{args.rank}"))
        receiver = Receiver(relay, args.arena)
        child = Child(args.rank, args.folder, report, receiver.move_tensors_to)
        packed = parent.recv_bytes()
        while packed:
            task = receiver.unpack(pickle.loads(packed))
            del packed
            gc.freeze()
            gc.enable()
            result = pack("The worker's result", task(child))
            _flush()
            parent.send(result)
            packed = parent.recv_bytes() if args.is_server else b""
    except BaseException as error:  # noqa: BLE001 - it is sent to the parent, which raises it
        report(error)
        _flush()
        if os.getppid() != caller:  # Its death is the cause, and the folder is still there.
            _end_with_parent(args)
        os._exit(1)  # An orderly exit could wait for ever on a collective.


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # Its reader has gone, or it is closed.
            stream.flush()


def _terminate(number: int, frame: object) -> NoReturn:
    raise Terminated


def _end_with_parent(args: WorkerArgs) -> None:
    os.read(args.lifeline, 1)  # Nothing is ever written, so this returns when the parent is gone.
    shutil.rmtree(args.folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process leads a group that holds only its own children.
