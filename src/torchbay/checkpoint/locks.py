"""Locks that the operating system releases when their process ends, however it ends."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from torchbay.checkpoint.agreement import agreed
from torchbay.core.messages import describe_error, warn
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError

_LOCK_NAME = ".torchbay.lock"
_held: set[int] = set()


def _close_in_child() -> None:
    # A forked loader worker would keep the lock alive after its parent was killed.
    while _held:
        os.close(_held.pop())


if sys.platform == "win32":

    def flock(descriptor: int, *, shared: bool = False) -> None:
        raise OSError("Windows has no flock")

else:
    import fcntl

    os.register_at_fork(after_in_child=_close_in_child)

    def flock(descriptor: int, *, shared: bool = False) -> None:
        """Lock an open file, or raise `BlockingIOError` if another process has locked it."""
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


@contextlib.contextmanager
def lock_folder(folder: Path, ranks: Collectives) -> Iterator[None]:
    """Make the folder, and keep other jobs out of it. Every rank must enter this."""
    with contextlib.ExitStack() as held:
        with agreed(ranks):
            if ranks.is_main:
                held.enter_context(exclusive(folder / _LOCK_NAME, folder))
        yield


@contextlib.contextmanager
def exclusive(lock: Path, guarded: Path) -> Iterator[None]:
    """Create and lock the file `lock`, and remove it afterwards."""
    try:
        descriptor = _acquire(lock, guarded)
    except OSError as error:
        raise CheckpointError(
            f"{guarded} cannot be written ({describe_error(error)}). Check the folder, its "
            "permissions and the free space."
        ) from error
    try:
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with contextlib.suppress(OSError):  # A file that nobody has locked blocks nobody.
                lock.unlink()
            os.close(descriptor)


def _acquire(lock: Path, guarded: Path) -> int:
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as opened:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            opened.callback(os.close, descriptor)
            _lock_or_refuse(descriptor, guarded)
            # The last holder may have removed the file since it was opened here.
            if is_at(descriptor, lock):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                _held.add(descriptor)
                opened.pop_all()
                return descriptor


def _lock_or_refuse(descriptor: int, guarded: Path) -> None:
    try:
        flock(descriptor)
    except BlockingIOError:
        holder = os.read(descriptor, 200).decode(errors="replace") or "just started"
        raise CheckpointError(
            f"{guarded} is in use by another job ({holder}), and the two would overwrite each "
            "other's checkpoints. Wait for that job to end, or choose another path."
        ) from None
    except OSError as error:
        warn(
            f"{guarded} cannot be locked ({describe_error(error)}), so nothing keeps a second job "
            "from overwriting it. Give each job its own path."
        )


def is_at(descriptor: int, path: Path) -> bool:
    """Whether an open file is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
