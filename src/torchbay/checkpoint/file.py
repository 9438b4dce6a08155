"""The single file: writing it all or nothing, and reading it without trusting it."""

import bisect
import ctypes
import functools
import hashlib
import mmap
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbay.checkpoint.locks import is_at
from torchbay.checkpoint.states import RUN_KEY, VERSION_KEY, part_of, require_known_version
from torchbay.checkpoint.storage import replacing, require_ours
from torchbay.core.messages import describe_error
from torchbay.errors import CheckpointError

FORMAT_VERSION = 1

_BLOCK_BYTES = 32 << 20
_FOLDER_ATTRIBUTE = 0x10
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    pickle.UnpicklingError,
    EOFError,
    RuntimeError,
    ValueError,
    LookupError,
    OverflowError,
)


def write(path: Path, contents: Mapping[str, object]) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        require_ours(path, is_folder=False)
        with replacing(path) as file:
            torch.save({VERSION_KEY: FORMAT_VERSION, **contents}, file)
            file.flush()
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise TypeError(f"it would need code to load: {', '.join(sorted(unsafe))}")
    except (TypeError, AttributeError, pickle.PickleError, RecursionError) as error:
        raise not_plain_data(path, error) from error
    except (OSError, RuntimeError, ValueError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch raises its own on top.
            cause = cause.__context__
        reason = describe_error(cause if isinstance(cause, OSError) else error)
        raise CheckpointError(
            f"{path} cannot be written ({reason}). An earlier file there is "
            "untouched. Check the folder, its permissions and the free space."
        ) from error
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def not_plain_data(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} was not written ({describe_error(error)}). A checkpoint can hold tensors, "
        "numbers, strings, lists and dicts, and top-level objects with a state_dict. Convert other "
        "values to these."
    )


class FileSource:
    """The file, mapped into memory. Without `verify`, no tensor is read to open it."""

    def __init__(self, path: Path, *, verify: bool) -> None:
        self._mapped: list[torch.UntypedStorage] = []
        self.identity = ""
        try:
            contents = self._load(path, verify)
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
                f"{path} is truncated, damaged or not a checkpoint ({why}). Use another copy."
            ) from error
        _require_known_format(path, contents)
        self._mapped.sort(key=torch.UntypedStorage.data_ptr)
        # Any: a checkpoint holds whatever its writer put there.
        self.contents: dict[str, Any] = contents

    def read(self, saved: Tensor) -> Tensor:
        whole = saved.clone()
        self._release(saved)
        return whole

    def read_into(self, out: Tensor, saved: Tensor, offsets: Sequence[int]) -> None:
        part = part_of(saved, offsets, out.shape)
        if part.nbytes <= _BLOCK_BYTES:
            out.copy_(part)
            self._release(saved)
            return
        rows = max(1, len(part) * _BLOCK_BYTES // part.nbytes)
        for start in range(0, len(part), rows):
            out[start : start + rows].copy_(part[start : start + rows])
            self._release(saved)

    def _load(self, path: Path, verify: bool) -> Any:
        while True:
            self._mapped.clear()
            with path.open("rb") as file:
                with zipfile.ZipFile(file) as archive:
                    can_map = _check_archive(archive, verify)
                    checksums = sorted(each.CRC for each in archive.infolist() if each.file_size)
                self.identity = hashlib.sha256(repr(checksums).encode()).hexdigest()
                # Given a name with this ending, torch would expect that format.
                if not can_map or path.name.endswith(".safetensors"):
                    file.seek(0)
                    return torch.load(file, map_location="cpu", weights_only=True)
                contents = torch.load(path, map_location=self._note, weights_only=True, mmap=True)
                # torch maps a file only by its name, which a running job may just have replaced.
                if is_at(file.fileno(), path):
                    return contents

    # Any: torch annotates this callback with its deprecated Storage class.
    def _note(self, storage: Any, location: str) -> Any:
        self._mapped.append(storage)
        return storage

    def _release(self, saved: Tensor) -> None:
        """Drop the mapped pages that were read, or they would add up to a copy of the file."""
        if sys.platform != "linux" or type(saved) is not Tensor or saved.layout != torch.strided:
            return
        start = saved.untyped_storage().data_ptr()
        at = bisect.bisect_left(self._mapped, start, key=torch.UntypedStorage.data_ptr)
        if start and at < len(self._mapped) and self._mapped[at].data_ptr() == start:
            first = start - start % mmap.PAGESIZE
            length = start - first + self._mapped[at].nbytes()
            _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _check_archive(archive: zipfile.ZipFile, verify: bool) -> bool:
    """Raise if the zip archive is damaged, and say whether its bytes can be used where they lie."""
    can_map = True
    for entry in archive.infolist():
        # Python reads such an entry, but torch skips it and uses uninitialized memory.
        if entry.external_attr & _FOLDER_ATTRIBUTE and entry.file_size:
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{entry.filename} has an unknown compression")
        can_map &= entry.compress_type == zipfile.ZIP_STORED
        if entry.filename.endswith("/byteorder"):
            can_map &= archive.read(entry) == sys.byteorder.encode()
        # torch does not verify checksums, so a damaged tensor would load without a word.
        if verify or not entry.filename.rpartition("/")[2].isdigit():
            _read_through(archive, entry)
    return can_map


def _read_through(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    try:
        with archive.open(entry) as stream:
            while stream.read(1 << 20):
                pass
    except zipfile.BadZipFile as error:
        raise zipfile.BadZipFile(f"the checksum of {entry.filename} is wrong") from error


def _require_known_format(path: Path, contents: object) -> None:
    entries = contents if isinstance(contents, dict) else {}
    version = entries.get(VERSION_KEY)
    require_known_version(path, version, FORMAT_VERSION)
    run = entries.get(RUN_KEY)
    is_ours = isinstance(run, dict) and {"random", "scaler", "kinds"} <= run.keys()
    if type(version) is not int or version < 1 or not is_ours:
        raise CheckpointError(
            f"{path} is not a torchbay checkpoint: it lacks a valid {VERSION_KEY!r} or "
            f"{RUN_KEY!r}. Read another program's weights with torch.load and load_state_dict."
        )
