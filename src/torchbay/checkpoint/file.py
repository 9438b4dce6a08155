"""Writing a checkpoint all or nothing, and reading one without trusting it."""

import contextlib
import glob
import os
import pickle
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from torchbay.core.messages import describe_error
from torchbay.errors import CheckpointError

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
#: Holds the random states and the loss scale.
RUN_KEY = "torchbay"

_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
)


def write(path: Path, contents: Mapping[str, object]) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with replacing(path) as file:
            torch.save({VERSION_KEY: FORMAT_VERSION, **contents}, file)
            file.flush()
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise TypeError(f"it would need code to load: {', '.join(sorted(unsafe))}")
    except (TypeError, AttributeError, pickle.PickleError) as error:
        raise CheckpointError(
            f"{path} was not written ({describe_error(error)}). A checkpoint holds tensors, "
            "numbers, strings, lists, dicts, and at its top level objects with a state_dict. "
            "Convert the rest."
        ) from error
    except (OSError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} cannot be written ({describe_error(error)}). An earlier file there is "
            "untouched. Check the folder, its permissions and the free space."
        ) from error
    finally:
        torch.serialization.set_crc32_options(had_checksums)


# Any: a checkpoint holds whatever its writer put there.
def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # torch does not verify checksums, so a damaged tensor would load without a word.
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read ({describe_error(error)}). Check the path, and that every "
            "machine can reach it."
        ) from error
    except _UNREADABLE as error:
        # torch's own message for a refused object advises turning the protection off.
        is_unsafe = isinstance(error, pickle.UnpicklingError)
        why = "it holds objects that need code to load" if is_unsafe else describe_error(error)
        raise CheckpointError(
            f"{path} is cut short, damaged or not a checkpoint ({why}). Use another copy."
        ) from error
    _require_known_format(path, contents)
    checked: dict[str, Any] = contents
    return checked


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    path = path.resolve()  # So that a link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(path)
    # Beside the target: a rename from another file system would be a copy.
    staged = path.with_name(f".{path.name}.{os.getpid()}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with staged.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_leftovers(path: Path) -> None:
    """Remove what killed writers have left."""
    for staged in path.parent.glob(f".{glob.escape(path.name)}.*.*.partial"):
        writer = staged.name.split(".")[-3]
        if writer.isdigit() and not psutil.pid_exists(int(writer)):
            staged.unlink(missing_ok=True)


def _require_known_format(path: Path, contents: object) -> None:
    entries = contents if isinstance(contents, dict) else {}
    version = entries.get(VERSION_KEY)
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that "
            "this torchbay reads. Upgrade torchbay."
        )
    run = entries.get(RUN_KEY)
    is_ours = isinstance(run, dict) and {"random", "scaler", "kinds"} <= run.keys()
    if type(version) is not int or version < 1 or not is_ours:
        raise CheckpointError(
            f"{path} is not a torchbay checkpoint: it lacks a valid {VERSION_KEY!r} or "
            f"{RUN_KEY!r}. Read another program's weights with torch.load and load_state_dict."
        )
