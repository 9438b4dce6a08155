"""The bytes of tensors and arrays, which travel beside a pickle and not in it.

Ranges that overlap travel as one block, so views stay views. On the way to the workers, blocks go
into one file that has no name, which each worker maps copy on write.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import tempfile
import warnings
from typing import BinaryIO

import attrs
import numpy as np
import torch

from torchbay.launch.file_maps import FileMap, FileMaps

_ALIGNMENT = 64
# Below this a worker takes a copy, which can be resized as any tensor can.
_SHARED_BYTES = 1024


def open_arena() -> BinaryIO:
    """A file that vanishes with the last process to use it, and does not count as /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("torchbay"), "r+b")
    return tempfile.TemporaryFile()


@attrs.frozen
class Block:
    #: ``None`` for the bytes that were written with the pickle.
    file: FileMap | None
    offset: int
    size: int
    is_copied: bool
    #: Whether the copy is in shared memory, through which a process steers its loader workers.
    is_shared: bool = False


@attrs.frozen
class Place:
    block: int
    offset: int


@attrs.frozen
class Layout:
    """Where the spans of one pickle are."""

    blocks: list[Block]
    #: By the number that `Spans.add` gave.
    places: list[Place]
    #: The bytes themselves, or their range in the arena.
    contents: bytes | range


@attrs.frozen
class _Span:
    address: int
    end: int
    #: The same for the views of one storage.
    storage: int
    #: Keeps the memory alive.
    owner: object


class Spans:
    """The ranges of memory that one pickle refers to."""

    def __init__(self) -> None:
        self.file_maps = FileMaps()
        #: Storages that the receiver must be able to resize.
        self.resizable: set[int] = set()
        #: Storages that are in shared memory.
        self.shared: set[int] = set()
        self._spans: list[_Span] = []

    def add(self, owner: object, address: int, size: int, storage: int) -> int:
        self._spans.append(_Span(address, address + size, storage, owner))
        return len(self._spans) - 1

    def write(self, arena: BinaryIO | None) -> Layout:
        """Without an arena, all bytes go into the layout, those of mapped files too."""
        inline = io.BytesIO()
        sink = inline if arena is None else arena
        start = _round_up(sink.seek(0, os.SEEK_END), mmap.ALLOCATIONGRANULARITY)
        blocks: list[Block] = []
        places: dict[int, Place] = {}
        used = 0
        for members in self._overlapping():
            spans = [self._spans[each] for each in members]
            address = spans[0].address
            size = max(span.end for span in spans) - address
            for member, span in zip(members, spans, strict=True):
                places[member] = Place(len(blocks), span.address - address)
            if arena is not None and (found := self.file_maps.find(address, size)):
                blocks.append(Block(found.file, address - found.address, size, is_copied=False))
                continue
            is_own = arena is None or any(span.storage in self.resizable for span in spans)
            used = _round_up(used, _ALIGNMENT)
            is_copied = is_own or size < _SHARED_BYTES
            is_shared = arena is not None and any(span.storage in self.shared for span in spans)
            blocks.append(Block(None, used, size, is_copied, is_copied and is_shared))
            sink.seek(start + used)
            used += sink.write(_memory(address, size))
        sink.flush()
        contents = inline.getvalue() if arena is None else range(start, start + used)
        return Layout(blocks, [places[each] for each in range(len(places))], contents)

    def _overlapping(self) -> list[list[int]]:
        groups: list[list[int]] = []
        end, storage = -1, 0
        for number, span in sorted(enumerate(self._spans), key=lambda pair: pair[1].address):
            if span.address > end or (span.address == end and span.storage != storage):
                groups.append([])
            groups[-1].append(number)
            end, storage = max(end, span.end), span.storage
        return groups


@attrs.frozen
class Window:
    """A span's first byte, for NumPy."""

    buffer: mmap.mmap | memoryview
    offset: int


class SpanReader:
    """The spans of a layout, in the process that reads the pickle."""

    def __init__(self, layout: Layout, arena: int | None) -> None:
        self._layout = layout
        self._files: dict[FileMap, mmap.mmap] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._own: mmap.mmap | memoryview = memoryview(b"")
        if isinstance(contents := layout.contents, bytes):
            self._own = memoryview(contents)
        elif contents and arena is not None:
            size, start = len(contents), contents.start
            self._own = mmap.mmap(arena, size, access=mmap.ACCESS_COPY, offset=start)

    def file(self, span: int) -> FileMap | None:
        return self._layout.blocks[self._layout.places[span].block].file

    def window(self, span: int) -> Window:
        place = self._layout.places[span]
        block = self._layout.blocks[place.block]
        if block.is_copied:
            return Window(self._bytes(place.block).numpy().data, place.offset)
        return Window(self._source(block), block.offset + place.offset)

    def storage(self, span: int, itemsize: int) -> tuple[torch.UntypedStorage, int]:
        """The storage, and the span's offset in it, in items."""
        place = self._layout.places[span]
        whole = self._bytes(place.block)
        if lead := place.offset % itemsize:  # It overlaps bytes that start between two items.
            whole = torch.from_numpy(whole.numpy()[lead:])
        return whole.untyped_storage(), place.offset // itemsize

    def _source(self, block: Block) -> mmap.mmap | memoryview:
        if block.file is None:
            return self._own
        if block.file not in self._files:
            self._files[block.file] = block.file.open()
        return self._files[block.file]

    def _bytes(self, number: int) -> torch.Tensor:
        if number not in self._tensors:
            block = self._layout.blocks[number]
            source = np.frombuffer(self._source(block), np.uint8, block.size, block.offset)
            if block.is_copied:
                tensor = torch.empty(block.size, dtype=torch.uint8, device="cpu")
                if block.is_shared:
                    tensor.untyped_storage().share_memory_()
                ctypes.memmove(tensor.data_ptr(), source.ctypes.data, block.size)
            elif source.flags.writeable:
                tensor = torch.from_numpy(source)
            else:
                with warnings.catch_warnings():  # The script was told when it made the tensor.
                    warnings.simplefilter("ignore")
                    tensor = torch.from_numpy(source)
            self._tensors[number] = tensor
        return self._tensors[number]


def _memory(address: int, size: int) -> memoryview:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,)).data


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
