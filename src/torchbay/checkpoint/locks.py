"""Locks that the operating system releases when their process ends, however it ends."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.storage import writing
from torchbay.core.messages import describe_error, warn
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError

_LOCK_NAME = ".torchbay.lock"
#: An error without a number comes from Python, and so says nothing of the folder.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL, None)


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

    def require_present(descriptor: int) -> None:
        if not is_at(descriptor, lock):  # On NFS, a file that was just removed can still be locked.
            raise Timeout(str(lock))

    # A soft lock would outlive a killed job on another machine.
    held = FileLock(lock, blocking=False, fallback_to_soft=False, on_acquired=require_present)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held.acquire()
    except Timeout:
        raise CheckpointError(
            f"{guarded} is in use by another job, and the two would overwrite "
            "each other's checkpoints. Wait for that job to end, or choose another path."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            with writing(guarded):
                raise
        warn(
            f"{guarded} cannot be locked ({describe_error(error)}), so nothing keeps a second job "
            "from overwriting it. Give each job its own path."
        )
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:  # Not a forked loader worker.
            with contextlib.suppress(OSError):  # A file that nobody has locked blocks nobody.
                lock.unlink()
            held.release()


def is_at(descriptor: int, path: Path) -> bool:
    """Whether an open file is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
