"""Checking the paths that users pass, before any training is done."""

import os
from pathlib import Path

from torchbay.checkpoint.storage import is_url
from torchbay.core.messages import short_repr
from torchbay.errors import CheckpointError, MisconfigurationException


def checked_path(name: str, value: object) -> Path:
    """An absolute path, so that it means the same in a worker and after a change of folder."""
    problem = "this must be a non-empty string or a Path"
    if isinstance(value, str) and is_url(value):
        problem = "this is a URL, but it must be a path in the file system"
    elif isinstance(value, str | os.PathLike) and value != "":
        try:
            path = Path(value).expanduser().absolute()
            path.lstat()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return path
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            problem = f"it cannot be a path ({getattr(error, 'strerror', None) or str(error)[:80]})"
        else:
            return path
    raise MisconfigurationException(f"{name}={short_repr(value)}: {problem}. Pass another path.")


def require_writable(name: str, folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CheckpointError(
            f"{name}={short_repr(str(folder))} cannot be written: {nearest} is not a folder that "
            "you may write to. Choose another folder."
        )
