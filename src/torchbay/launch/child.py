"""The start and the end of a worker process. It must not load torch before it is watching."""

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import attrs

from torchbay.core.messages import describe_error
from torchbay.errors import WorkerError
from torchbay.launch.termination import Terminated


@attrs.frozen
class WorkerArgs:
    """What a process is told first, ahead of the packed task."""

    rank: int
    folder: str
    argv: list[str]
    #: The module that gives torch the device's kind, which unpickling may need.
    provider: str | None


@attrs.frozen
class Failure:
    rank: int | None
    #: To follow "rank 1".
    account: str
    #: When it happened. A death counts as earliest, because it makes peers raise.
    time: float = 0.0

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        if isinstance(error, Terminated):
            return cls(rank, "was ended by SIGTERM", time.time())
        trace = "".join(traceback.format_exception(error))
        return cls(rank, f"raised {describe_error(error)}\n\n{trace}", time.time())

    def as_error(self) -> WorkerError:
        who = "A worker" if self.rank is None else f"The worker of rank {self.rank}"
        return WorkerError(f"{who} {self.account}".rstrip(), self.rank)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    try:
        args: WorkerArgs = parent.recv()
        packed = parent.recv_bytes()
    except (EOFError, OSError):
        sys.exit(1)  # The parent has gone, so there is nobody to tell.
    threading.Thread(target=_end_with, args=(parent, args.folder), daemon=True).start()
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = args.argv
    reported: list[BaseException] = []

    def report(error: BaseException | Failure) -> None:
        if not reported:
            failure = error if isinstance(error, Failure) else Failure.of(args.rank, error)
            reported.append(failure.as_error())
            # The parent is about to interrupt all workers, and this one must reach its teardown.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            parent.send_bytes(pickle.dumps(failure))

    try:
        # Imports make a great many objects that never die, and scanning them slows the start.
        gc.disable()
        from torchbay.distributed.serialization import pack, unpack

        if args.provider:
            importlib.import_module(args.provider)
        task = unpack(packed)
        del packed
        gc.freeze()
        gc.enable()
        result = pack("The worker's result", task(args, report))
        parent.send_bytes(pickle.dumps(None))
        parent.send_bytes(result)
    except BaseException as error:  # noqa: BLE001 - it is sent to the parent, which raises it
        report(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An orderly exit could wait for ever on a collective.


def _terminate(number: int, frame: object) -> NoReturn:
    raise Terminated


def _end_with(parent: Connection, folder: str) -> None:
    """The parent sends nothing more, so reading returns only when it has died."""
    with contextlib.suppress(EOFError, OSError):
        os.read(parent.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process leads a group that holds only its own children.
