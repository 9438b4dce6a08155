"""The single file: writing it all or nothing, and reading it without trusting it."""

import ctypes
import hashlib
import mmap
import pickle
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbay.checkpoint.locks import is_at
from torchbay.checkpoint.states import (
    RUN_KEY,
    VERSION_KEY,
    explained,
    part_of,
    require_known_version,
)
from torchbay.checkpoint.storage import replacing, require_ours, writing
from torchbay.errors import CheckpointError

FORMAT_VERSION = 1

_BLOCK_BYTES = 32 << 20
_FOLDER_ATTRIBUTE = 0x10


def write(path: Path, contents: Mapping[str, object]) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with writing(path):
            require_ours(path, is_folder=False)
            with replacing(path) as file:
                torch.save({VERSION_KEY: FORMAT_VERSION, **contents}, file)
                file.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise TypeError(f"it would need code to load: {', '.join(sorted(unsafe))}")
    finally:
        torch.serialization.set_crc32_options(had_checksums)


class FileSource:
    """The file, mapped into memory. Without `verify`, no tensor is read to open it."""

    def __init__(self, path: Path, *, verify: bool) -> None:
        #: The storages that lie in the file, by their addresses.
        self._mapped: dict[int, torch.UntypedStorage] = {}
        remedy = "Check the path, and that every machine can reach it."
        with (
            explained(f"{path} is truncated, damaged or not a checkpoint", "Use another copy."),
            explained(f"{path} cannot be read", remedy, OSError),
        ):
            try:
                contents = self._load(path, verify)
            except pickle.UnpicklingError:  # torch's message advises turning the protection off.
                raise ValueError("it holds objects that need code to load") from None
        _require_known_format(path, contents)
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
        self._mapped[storage.data_ptr()] = storage
        return storage

    def _release(self, saved: Tensor) -> None:
        """Drop the mapped pages that were read, or they would add up to a copy of the file."""
        if sys.platform != "linux" or type(saved) is not Tensor or saved.layout != torch.strided:
            return
        start = saved.untyped_storage().data_ptr()
        if start and start in self._mapped:
            first = start - start % mmap.PAGESIZE
            length = ctypes.c_size_t(start - first + self._mapped[start].nbytes())
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), length, mmap.MADV_DONTNEED)


def _check_archive(archive: zipfile.ZipFile, verify: bool) -> bool:
    """Raise if the zip archive is damaged, and say whether its bytes can be used where they lie."""
    can_map = True
    for entry in archive.infolist():
        # Python reads such an entry, but torch skips it and uses uninitialized memory.
        if entry.external_attr & _FOLDER_ATTRIBUTE and entry.file_size:
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile(f"{entry.filename} is compressed, which torch.save never does")
        if entry.filename.endswith("/byteorder"):
            can_map &= archive.read(entry) == sys.byteorder.encode()
        # torch does not verify checksums, so a damaged tensor would load without a word.
        if verify or not entry.filename.rpartition("/")[2].isdigit():
            with archive.open(entry) as stream:
                while stream.read(1 << 20):
                    pass
    return can_map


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
