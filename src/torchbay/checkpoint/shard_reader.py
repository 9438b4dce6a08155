"""Reading a sharded checkpoint. torch.distributed.checkpoint plans which blocks a rank needs."""

import collections
import contextlib
import math
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbay.checkpoint.encoding import Stored, StoredSparse, decode
from torchbay.checkpoint.manifest import DAMAGE, Chunk, Shard, file_digest, read_manifest
from torchbay.checkpoint.states import part_of
from torchbay.checkpoint.storage import being_read
from torchbay.core.messages import describe_error
from torchbay.errors import CheckpointError


class ShardSource:
    """A sharded checkpoint. Opening it reads no shard: the tensors in `contents` are meta ones."""

    def __init__(self, path: Path, held: contextlib.ExitStack) -> None:
        self._path = path
        self._stored: dict[Tensor, Stored | StoredSparse] = {}
        self._holders: dict[str, list[Shard]] = collections.defaultdict(list)
        with self._as_checkpoint_error(
            "Use another copy, and check that every machine can reach it."
        ):
            manifest = read_manifest(path)
            self.identity = manifest.folder
            self._folder, self._shards = path / manifest.folder, manifest.shards
            held.enter_context(being_read(self._folder))
            for shard in self._shards:
                if (size := (self._folder / shard.name).stat().st_size) != shard.size:
                    raise ValueError(f"{shard.name} has {size} bytes, not {shard.size}")
                for name in shard.chunks:
                    self._holders[name].append(shard)
            # Any: a checkpoint holds whatever its writer put there.
            self.contents: dict[str, Any] = decode(manifest.contents, self._placeholder)

    @property
    def place(self) -> str:
        """The same for ranks that see the same files, and so can share the work of `verify`."""
        return f"{socket.gethostname()}:{self._folder.resolve()}"

    def verify(self, first: int, stride: int) -> None:
        """Check the checksum of every `stride`-th shard, starting with number `first`."""
        with self._as_checkpoint_error("Use another copy."):
            for shard in self._shards[first::stride]:
                if file_digest(self._folder / shard.name) != shard.sha256:
                    raise ValueError(
                        f"the checksum of {shard.name} is wrong: it was changed, or is from "
                        "another save"
                    )

    def read(self, saved: Tensor) -> Tensor:
        stored = self._stored[saved]
        if isinstance(stored, Stored):
            return self._read_dense(stored)
        indices, values = self._read_dense(stored.indices), self._read_dense(stored.values)
        return torch.sparse_coo_tensor(
            indices, values, stored.shape, check_invariants=True, is_coalesced=True
        )

    def read_into(self, out: Tensor, saved: Tensor, offsets: Sequence[int]) -> None:
        stored = self._stored[saved]
        assert isinstance(stored, Stored)
        self._copy(out, stored, offsets)

    def _read_dense(self, stored: Stored) -> Tensor:
        full = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self._copy(full, stored, [0] * full.ndim)
        return full

    def _copy(self, out: Tensor, stored: Stored, offsets: Sequence[int]) -> None:
        from safetensors import safe_open

        if not out.numel():
            return
        with self._as_checkpoint_error(
            "It changed while it was read, so the objects may be partly loaded. Load it again."
        ):
            for shard, inside, to, sizes in self._overlaps(stored, offsets, out.shape):
                # Opened for each block, as the mapped pages count as memory until it is closed.
                with safe_open(self._folder / shard.name, "pt") as file:
                    block = file.get_tensor(stored.name)
                    part_of(out, to, sizes).copy_(part_of(block, inside, sizes))

    def _overlaps(
        self, stored: Stored, offsets: Sequence[int], sizes: Sequence[int]
    ) -> Iterator["_Overlap"]:
        holders = self._holders[stored.name]
        chunks = [shard.chunks[stored.name] for shard in holders]
        if chunks == [Chunk(list(offsets), list(sizes))]:  # This needs no torch.distributed.
            yield _Overlap(holders[0], [0] * len(sizes), [0] * len(sizes), sizes)
            return
        from torch.distributed.checkpoint.metadata import (
            ChunkStorageMetadata,
            TensorProperties,
            TensorStorageMetadata,
        )
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        saved = TensorStorageMetadata(
            TensorProperties(stored.dtype),
            torch.Size(stored.shape),
            [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in chunks],
        )
        wanted = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        for item in create_read_items_for_chunk_list(stored.name, saved, [wanted]):
            assert item.storage_index.index is not None
            shard = holders[item.storage_index.index]
            yield _Overlap(shard, item.storage_offsets, item.dest_offsets, item.lengths)

    def _placeholder(self, stored: Stored | StoredSparse) -> Tensor:
        for each in [stored] if isinstance(stored, Stored) else [stored.indices, stored.values]:
            self._require_filled(each)
        if isinstance(stored, Stored):
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        else:
            dtype = stored.values.dtype
            tensor = torch.empty(stored.shape, dtype=dtype, layout=torch.sparse_coo, device="meta")
        self._stored[tensor] = stored
        return tensor

    def _require_filled(self, stored: Stored) -> None:
        """Blocks lie on a grid, and whatever they left out would be uninitialized memory."""
        if not math.prod(stored.shape):
            return
        holders = self._holders[stored.name]
        chunks = [shard.chunks[stored.name] for shard in holders]
        cells, is_whole = 1, all(len(each.offsets) == len(stored.shape) for each in chunks)
        for dim, length in enumerate(stored.shape if is_whole else ()):
            spans = sorted({(c.offsets[dim], c.offsets[dim] + c.sizes[dim]) for c in chunks})
            is_whole &= [0, *(end for _, end in spans)] == [*(start for start, _ in spans), length]
            cells *= len(spans)
        is_whole &= cells == len({tuple(each.offsets) for each in chunks})
        if not is_whole or math.prod(stored.shape) > sum(shard.size for shard in holders):
            raise ValueError(f"the shards of {stored.name} do not fill the shape {stored.shape}")

    @contextlib.contextmanager
    def _as_checkpoint_error(self, remedy: str) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except (*DAMAGE, OSError, SafetensorError) as error:
            raise CheckpointError(
                f"{self._path} is incomplete, damaged or not a checkpoint "
                f"({describe_error(error)}). {remedy}"
            ) from error


class _Overlap(NamedTuple):
    """What a shard has of a wanted block."""

    shard: Shard
    offsets_in_shard: Sequence[int]
    offsets_in_block: Sequence[int]
    sizes: Sequence[int]
