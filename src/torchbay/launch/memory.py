"""The bytes of tensors and arrays, which travel beside a pickle and not in it.

Ranges that overlap travel as one block, so views stay views. On the way to the workers, blocks go
into one file that has no name, the arena, which each worker maps copy on write.
"""

import ctypes
import functools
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


@attrs.define
class Block:
    """A range of memory. `Spans.write` turns its address into an offset in a file."""

    start: int
    size: int
    #: Where each of its spans starts in it, by the number that `Spans.add` gave.
    spans: dict[int, int]
    #: The storages, or the base arrays, that those belong to.
    storages: set[int]
    #: ``None`` for the bytes that were written with the pickle.
    file: FileMap | None = None
    is_copied: bool = False
    #: Whether the copy is in shared memory, through which a process steers its loader workers.
    is_shared: bool = False


class Spans:
    """The ranges of memory that one pickle refers to."""

    def __init__(self) -> None:
        self.file_maps = FileMaps()
        #: Storages that the receiver must be able to resize.
        self.resizable: set[int] = set()
        #: Storages that are in shared memory.
        self.shared: set[int] = set()
        self._spans: list[tuple[int, int, int, int, object]] = []

    def add(self, owner: object, address: int, size: int, storage: int) -> int:
        """`owner` keeps the memory alive, and `storage` is the same for all views of it."""
        self._spans.append((address, len(self._spans), size, storage, owner))
        return len(self._spans) - 1

    def write(self, arena: BinaryIO | None) -> tuple[list[Block], bytes | range]:
        """The blocks, and their range in the arena. Without an arena, the bytes themselves."""
        inline = io.BytesIO()
        sink = arena or inline
        start = _round_up(sink.seek(0, os.SEEK_END), mmap.ALLOCATIONGRANULARITY)
        blocks, used = self._blocks(), 0
        for block in blocks:
            if arena and (found := self.file_maps.find(block.start, block.size)):
                block.file, block.start = found.file, block.start - found.address
                continue
            is_own = not arena or bool(block.storages & self.resizable)
            block.is_copied = is_own or block.size < _SHARED_BYTES
            block.is_shared = bool(arena and block.storages & self.shared)
            memory = _memory(block.start, block.size)
            block.start = _round_up(used, _ALIGNMENT)
            sink.seek(start + block.start)
            used = block.start + sink.write(memory)
        sink.flush()
        return blocks, range(start, start + used) if arena else inline.getvalue()

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = []
        end = -1
        for address, number, size, storage, _ in sorted(self._spans):
            if address > end or (address == end and storage not in blocks[-1].storages):
                blocks.append(Block(address, 0, {}, set()))
            block, end = blocks[-1], max(end, address + size)
            block.size, block.spans[number] = end - block.start, address - block.start
            block.storages.add(storage)
        return blocks


@attrs.frozen
class Span:
    """A span in the process that reads the pickle."""

    block: Block
    #: The block's bytes, and the map or the pickle that they came from.
    tensor: torch.Tensor
    source: mmap.mmap | bytes
    #: Where the span starts among them.
    offset: int


def read(blocks: list[Block], contents: bytes | range, arena: int | None) -> dict[int, Span]:
    """By their numbers. `arena` is the file's descriptor."""
    own: mmap.mmap | bytes = contents if isinstance(contents, bytes) else b""
    if isinstance(contents, range) and contents and arena is not None:
        own = mmap.mmap(arena, len(contents), access=mmap.ACCESS_COPY, offset=contents.start)
    spans, opened = {}, functools.cache(FileMap.open)
    for block in blocks:
        source = opened(block.file) if block.file else own
        tensor = _bytes(block, source)
        spans.update({key: Span(block, tensor, source, at) for key, at in block.spans.items()})
    return spans


def _bytes(block: Block, source: mmap.mmap | bytes) -> torch.Tensor:
    array = np.frombuffer(source, np.uint8, block.size, block.start)
    if block.is_copied:
        tensor = torch.empty(block.size, dtype=torch.uint8, device="cpu")
        if block.is_shared:
            tensor.untyped_storage().share_memory_()
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, block.size)
        return tensor
    with warnings.catch_warnings():  # If it is read-only, the script was told of that.
        warnings.simplefilter("ignore")
        return torch.from_numpy(array)


def _memory(address: int, size: int) -> memoryview:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,)).data


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
