"""Finding the file behind memory that is mapped, so that another process can map it too."""

from __future__ import annotations

import bisect
import functools
import mmap
from pathlib import Path
from typing import Any

import attrs
import numpy as np

_MAPS = Path("/proc/self/maps")
_DETAILS = Path("/proc/self/smaps")


@attrs.frozen
class FileMap:
    """A part of a file."""

    path: str
    offset: int
    size: int
    #: One of mmap's ``ACCESS_`` constants.
    access: int

    def open(self) -> mmap.mmap:
        path = Path(self.path)
        with path.open("r+b" if self.access == mmap.ACCESS_WRITE else "rb") as file:
            size = min(self.size, path.stat().st_size - self.offset)  # The last page is partial.
            return mmap.mmap(file.fileno(), size, access=self.access, offset=self.offset)


@attrs.frozen
class Mapped:
    address: int
    file: FileMap


class FileMaps:
    """This process's maps. Linux lists them all. Elsewhere only NumPy's are known."""

    def __init__(self) -> None:
        self._noted: set[Mapped] = set()

    def note(self, array: np.ndarray[Any, Any]) -> None:
        """Learn of the ``np.memmap`` that the array is a view of, if there is one."""
        base: object = array.base
        while isinstance(base, np.ndarray):
            array, base = base, base.base
        if not (isinstance(array, np.memmap) and isinstance(base, mmap.mmap)):
            return
        if array.filename and array.mode != "c" and Path(array.filename).is_file():
            lead = array.offset % mmap.ALLOCATIONGRANULARITY
            access = mmap.ACCESS_READ if array.mode == "r" else mmap.ACCESS_WRITE
            file = FileMap(str(array.filename), array.offset - lead, len(base), access)
            self._noted.add(Mapped(array.ctypes.data - lead, file))

    def find(self, address: int, size: int) -> Mapped | None:
        """The map that holds these bytes, if its file has the same bytes."""
        at = bisect.bisect_right(self._all, address, key=lambda each: each.address)
        if not at or address + size > (found := self._all[at - 1]).address + found.file.size:
            return None
        is_private = found.file.access == mmap.ACCESS_COPY
        return None if is_private and found.address in self._written else found

    @functools.cached_property
    def _all(self) -> list[Mapped]:
        if not _MAPS.exists():
            return sorted(self._noted, key=lambda each: each.address)
        found = []
        for line in _MAPS.read_text(errors="surrogateescape").splitlines():
            span, flags, offset, *_, path = line.split(maxsplit=5)
            # The name of a file that is gone ends in " (deleted)".
            if path.startswith("/") and ".so" not in Path(path).suffixes and Path(path).is_file():
                start, end = (int(each, 16) for each in span.split("-"))
                shared = mmap.ACCESS_WRITE if "w" in flags else mmap.ACCESS_READ
                access = shared if "s" in flags else mmap.ACCESS_COPY
                found.append(Mapped(start, FileMap(path, int(offset, 16), end - start, access)))
        return found

    @functools.cached_property
    def _written(self) -> set[int]:
        """The addresses of the copy-on-write maps that no longer match their files."""
        written, address = set(), 0
        for line in _DETAILS.read_text(errors="surrogateescape").splitlines():
            name, value, *_ = *line.split(), ""
            if not name.endswith(":"):
                address = int(name.partition("-")[0], 16)
            elif name in ("Anonymous:", "Swap:") and int(value):
                written.add(address)
        return written
