"""Putting a file or a folder in place all or nothing, finding it, and removing it."""

import contextlib
import errno
import glob
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from torchbay.core.messages import describe_error
from torchbay.errors import CheckpointError

MANIFEST = "manifest.json"
#: This tells a manifest, even a damaged one, from another program's file of that name.
MANIFEST_FORMAT = "torchbay sharded checkpoint"


def is_url(path: str) -> bool:
    """`Path` would take ``s3://bucket`` for a folder named ``s3:``."""
    return bool(re.match(r"\w[\w+]+://", path))


def locate(path: Path) -> Path:
    """Where the checkpoint of that name is: set aside, if a change of format was interrupted."""
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises where it may not look
        return path
    aside = _aside(Path(os.path.realpath(path)))
    return aside if os.path.exists(aside) else path  # noqa: PTH110


def exists(path: Path) -> bool:
    """Whether there is a checkpoint of either format, whole or damaged."""
    return locate(path).exists()


def is_sharded_checkpoint(path: Path) -> bool:
    manifest = path / MANIFEST
    return manifest.is_file() and MANIFEST_FORMAT.encode() in manifest.read_bytes()


def remove(path: Path) -> None:
    """Remove a checkpoint of either format, if there is one. A kill leaves it whole or gone."""
    try:
        if not path.is_symlink():
            _require_no_other_folder(path)
        for each in (_aside(path), path):
            if os.path.lexists(each):
                _delete(each.rename(_staging_name(path)))
        remove_leftovers(path)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be removed ({describe_error(error)}). Check the path and its "
            "permissions."
        ) from error


def _require_no_other_folder(path: Path) -> None:
    if path.is_dir() and not is_sharded_checkpoint(path):
        raise IsADirectoryError("it is a folder that is not a sharded checkpoint")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()  # So that a link stays a link.
    with staging(path, is_folder=False) as staged:
        with staged.open("wb") as file:
            _copy_permissions(path, staged)
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(staged, path)


@contextlib.contextmanager
def staging(path: Path, *, is_folder: bool) -> Iterator[Path]:
    """An empty file or folder to build `path` in. It is removed unless it is published."""
    if not (is_folder and path.is_dir() and not any(path.iterdir())):
        _require_no_other_folder(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(path)
    staged = _staging_name(path)
    with contextlib.ExitStack() as cleanups:
        cleanups.callback(_delete, staged)
        if is_folder:
            staged.mkdir()
            _copy_permissions(path, staged)
        else:
            staged.touch(exist_ok=False)
        # The lock tells other writers that this one lives. Without locks they cannot know.
        _try_lock(staged, cleanups)
        yield staged


def publish(staged: Path, path: Path) -> None:
    # A rename cannot put a folder in a file's place, or the reverse.
    if path.exists() and path.is_dir() != staged.is_dir():
        _delete(_aside(path))
        path.rename(_aside(path))
    staged.replace(path)
    sync(path.parent)
    _remove_superseded(path)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network file systems cannot sync a folder.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
                    raise


def remove_leftovers(path: Path) -> None:
    """Remove what killed writers have left. A process id would not tell, as ids are reused."""
    _remove_superseded(path)
    for staged in path.parent.glob(f".{glob.escape(path.name)}.*.*.partial"):
        if staged.name.count(".") == path.name.count(".") + 4 and not _is_locked(staged):
            _delete(staged)


def _remove_superseded(path: Path) -> None:
    if path.exists() and _aside(path).exists():
        _delete(_aside(path).rename(_staging_name(path)))


def _is_locked(staged: Path) -> bool:
    with contextlib.ExitStack() as held:
        return _try_lock(staged, held) is False


def _try_lock(staged: Path, held: contextlib.ExitStack) -> bool | None:
    """Whether it was free, and is now locked until `held` closes; ``None`` without locks."""
    # NFS locks only a file that is open for writing. Windows would block our own writes.
    with contextlib.suppress(OSError):
        if os.name == "posix":
            flags = os.O_RDONLY if staged.is_dir() else os.O_RDWR
            return lock_descriptor(held.enter_context(_opened(staged, flags)), blocking=False)
    return None


@contextlib.contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _copy_permissions(path: Path, staged: Path) -> None:
    try:
        old = locate(path).stat()
    except FileNotFoundError:
        return
    mode = stat.S_IMODE(old.st_mode)
    if stat.S_ISDIR(old.st_mode) != staged.is_dir():
        # Whoever could read the file may enter the folder.
        mode = mode | 0o700 | (mode & 0o044) >> 2 if staged.is_dir() else mode & 0o666
    # Some file systems have no modes, and only a member may give a file to a group.
    with contextlib.suppress(OSError):
        staged.chmod(mode)
        if old.st_gid != staged.stat().st_gid:
            shutil.chown(staged, group=old.st_gid)


def _staging_name(path: Path) -> Path:
    # Beside the target: a rename from another file system would be a copy.
    return path.with_name(f".{path.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.partial")


def _aside(path: Path) -> Path:
    return path.parent / f".{path.name}.previous"


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # The next save tries again.
    else:
        path.unlink(missing_ok=True)
