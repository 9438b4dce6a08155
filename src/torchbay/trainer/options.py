"""Checking what users pass, before anything is started or changed."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias

import attrs

from torchbay.checkpoint.storage import is_url
from torchbay.core.messages import short_repr
from torchbay.core.options import whole_number
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, ContractError, MisconfigurationException

Loader: TypeAlias = Iterable[object] | Callable[[Worker], Iterable[object]]
# Any: the Trainer's signatures have checked the model's type, and a DataLoader does not know the
# type of its batches.
Step: TypeAlias = Callable[[Any, Any], object]
ComputeMetrics: TypeAlias = Callable[[Any], Mapping[str, SupportsFloat]]


@attrs.frozen(kw_only=True)
class Settings:
    """Those of the Trainer's options that the loop reads. A limit that is not set is infinite."""

    epoch_limit: float
    step_limit: float
    max_norm: float | None
    validate_every: int | None
    #: The path of ``last.pt``.
    last: Path | None
    checkpoint_every: int | None
    sharded_checkpoints: bool
    callbacks: tuple[object, ...]
    progress: bool


def count(name: str, value: object) -> int:
    return whole_number(name, whole_number(name, value), most=sys.maxsize)


def optional_count(name: str, value: object) -> int | None:
    return None if value is None else count(name, value)


def require_functions(**given: object) -> None:
    """All but ``step`` may be ``None``."""
    for name, value in given.items():
        if not callable(value) and (value is not None or name == "step"):
            raise ContractError(f"{name}={short_repr(value)}: this must be a function. Pass one.")


def by_prefix(val_loader: Loader | Mapping[str, Loader] | None) -> dict[str, Loader]:
    """Each validation loader, under the prefix of its metrics."""
    if not isinstance(val_loader, Mapping):
        return {} if val_loader is None else {"val/": val_loader}
    if not val_loader or not all(isinstance(name, str) and name for name in val_loader):
        raise ContractError(
            f"val_loader has the names {short_repr(list(val_loader))}, but it needs one or more, "
            "each a non-empty string, as in {'news': a, 'web': b}."
        )
    return {f"val/{name}/": each for name, each in val_loader.items()}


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
