"""Putting a file or a folder in place all or nothing, finding it, and removing it."""

import contextlib
import errno
import os
import pickle
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from torchbay.checkpoint.states import explained
from torchbay.errors import CheckpointError

MANIFEST = "manifest.json"
#: This tells a manifest, even a damaged one, from another program's file of that name.
MANIFEST_FORMAT = "torchbay sharded checkpoint"
LARGEST_MANIFEST = 2**30

_HEAD_BYTES = 1024
_SHARD_FOLDER = re.compile(r"shards-[0-9a-f]{12}")
# The second form is the temporary file of safetensors.
_SHARD = re.compile(r"rank-\d+-\d+\.safetensors|\.tmp\w{6}")
# Even a truncated file starts with these keys of its pickle.
_FILE_START = re.compile(rb"PK.*format_version.{,16}torchbay", re.DOTALL)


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


def read_manifest_text(path: Path) -> bytes:
    if (path / MANIFEST).stat().st_size > LARGEST_MANIFEST:
        raise ValueError(f"its {MANIFEST} has over {LARGEST_MANIFEST} bytes")
    return (path / MANIFEST).read_bytes()


def is_sharded_checkpoint(path: Path) -> bool:
    try:
        return (path / MANIFEST).is_file() and MANIFEST_FORMAT.encode() in read_manifest_text(path)
    except ValueError:
        return False


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain why a checkpoint of either format was not written."""
    remedy = (
        "An earlier checkpoint there is untouched. Check the folder, its permissions and the free "
        "space, and that every machine that writes can reach it."
    )
    kinds = (TypeError, KeyError, AttributeError, pickle.PickleError, RecursionError)
    with explained(f"{path} cannot be written", remedy), holding_plain_data(path, *kinds):
        yield


def holding_plain_data(
    path: Path, *kinds: type[Exception]
) -> contextlib.AbstractContextManager[None]:
    remedy = (
        "A checkpoint can hold tensors, numbers, strings, lists and dicts, and top-level objects "
        "with a state_dict. Convert other values to these."
    )
    return explained(f"{path} was not written", remedy, *kinds)


def require_ours(path: Path, *, is_folder: bool) -> None:
    """Refuse to put a checkpoint file or folder in the place of what torchbay did not write."""
    problem = None
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not _FILE_START.match(head):
            problem = "it is a file that is not a torchbay checkpoint"
    elif is_sharded_checkpoint(path):
        if not is_folder and (others := sorted(set(path.rglob("*")) - set(_own_parts(path)))):
            problem = f"its folder also holds {others[0].relative_to(path)}"
    elif path.exists() and not (is_folder and path.is_dir() and not any(path.iterdir())):
        problem = "it is a folder that is not a sharded checkpoint, or a special file"
    if problem:
        raise CheckpointError(
            f"{path} is left as it is: {problem}, and torchbay deletes only what it wrote. Move "
            "that away, or choose another path."
        )


def remove(path: Path) -> bool:
    """Remove a checkpoint, unless it is being loaded. A kill leaves it whole or gone."""
    with explained(f"{path} cannot be removed", "Check the path and its permissions.", OSError):
        if not path.is_symlink():
            require_ours(path, is_folder=is_sharded_checkpoint(path))
            if any(map(_is_locked, _shard_folders(path))):
                return False
            if path.is_dir() and set(path.rglob("*")) - set(_own_parts(path)):
                _remove_parts(_own_parts(path))  # The user's files stay where they are.
                return True
        for each in (_aside(path), path):
            if os.path.lexists(each):
                _delete(each.rename(_staging_name(path)))
        remove_leftovers(path)
    return True


def _shard_folders(path: Path) -> list[Path]:
    return [each for each in path.glob("shards-*") if _SHARD_FOLDER.fullmatch(each.name)]


def remove_shards(path: Path, *, but: str) -> None:
    """Those that are being loaded stay as well. The next save tries again."""
    for folder in _shard_folders(path):
        if folder.name != but and not _is_locked(folder):
            with contextlib.suppress(OSError):
                _remove_parts([*_shards_in(folder), folder])


@contextlib.contextmanager
def being_read(folder: Path) -> Iterator[None]:
    """Keep saves from removing a folder of shards. filelock has no lock that readers can share."""
    with contextlib.ExitStack() as held:
        if os.name == "posix":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(held.enter_context(_opened(folder)), fcntl.LOCK_SH)
        yield


def _shards_in(folder: Path) -> list[Path]:
    return [each for each in folder.glob("*") if _SHARD.fullmatch(each.name)]


def _own_parts(path: Path) -> list[Path]:
    """What saves have put in a sharded checkpoint, in the order in which to remove it."""
    shards = [each for folder in _shard_folders(path) for each in (*_shards_in(folder), folder)]
    return [path / MANIFEST, *path.glob(f".{MANIFEST}.*.partial"), *shards]


def _remove_parts(parts: list[Path]) -> None:
    for each in parts:
        if not each.is_dir():
            each.unlink()
        elif not any(each.iterdir()):
            each.rmdir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()  # So that a link stays a link.
    if path.is_dir() and not is_sharded_checkpoint(path):
        raise IsADirectoryError("it is a folder")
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
        _is_locked(staged, keep=cleanups)
        yield staged


def publish(staged: Path, path: Path) -> None:
    # A rename cannot put a folder in a file's place, or the reverse.
    if path.exists() and path.is_dir() != staged.is_dir():
        _delete(_aside(path))
        for folder in _shard_folders(path):  # Wait for those who are loading it.
            with contextlib.suppress(OSError), _opened(folder) as descriptor:
                lock_descriptor(descriptor)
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
    pattern = re.compile(rf"\.{re.escape(path.name)}\.\d+\.[0-9a-f]{{8}}\.partial")
    names = os.listdir(path.parent) if path.parent.is_dir() else []  # noqa: PTH208 - it may hold thousands
    for staged in map(path.with_name, filter(pattern.fullmatch, names)):
        if not _is_locked(staged):
            _delete(staged)


def _remove_superseded(path: Path) -> None:
    if path.exists() and _aside(path).exists():
        _delete(_aside(path).rename(_staging_name(path)))


def _is_locked(path: Path, keep: contextlib.ExitStack | None = None) -> bool:
    """Whether another has locked it. If not, our own lock stays until `keep` closes."""
    # NFS locks only a file that is open for writing. Windows would block our own writes.
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        if os.name == "posix":
            flags = os.O_RDONLY if path.is_dir() else os.O_RDWR
            was_free = lock_descriptor(opened.enter_context(_opened(path, flags)), blocking=False)
            if keep is not None:  # Without a lock it is closed, so that it can be renamed.
                keep.push(opened.pop_all())
            return not was_free
    return False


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
