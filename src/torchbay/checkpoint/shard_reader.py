"""Reading a sharded checkpoint, of which a rank touches only the blocks that it needs."""

import contextlib
import operator
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbay.checkpoint import manifest
from torchbay.checkpoint.states import explained, part_of
from torchbay.checkpoint.storage import being_read
from torchbay.distributed.collectives import Collectives


class ShardSource:
    """A sharded checkpoint. Opening it reads no shard: the tensors in `contents` are meta ones."""

    def __init__(self, path: Path, held: contextlib.ExitStack) -> None:
        self._damaged = f"{path} is incomplete, damaged or not a checkpoint"
        self._names: dict[Tensor, str] = {}
        #: The indices and the values of each sparse tensor.
        self._sparse: dict[Tensor, tuple[Tensor, Tensor]] = {}
        remedy = "Use another copy, and check that every machine can reach it."
        with explained(self._damaged, remedy):
            found = manifest.read_manifest(path)
            self.identity = found["folder"]
            self._folder, self._shards = path / found["folder"], found["shards"]
            held.enter_context(being_read(self._folder))
            for shard in self._shards:
                if (size := (self._folder / shard["name"]).stat().st_size) != shard["size"]:
                    raise ValueError(f"{shard['name']} has {size} bytes, not {shard['size']}")
            self._holders = manifest.holders_by_name(self._shards)
            # Any: a checkpoint holds whatever its writer put there.
            self.contents: dict[str, Any] = manifest.decode(found["contents"], self._placeholder)

    def verify(self, ranks: Collectives) -> None:
        """Check the shards' checksums. Ranks that see the same files share that work."""
        place = f"{socket.gethostname()}:{self._folder.resolve()}"
        peers = [rank for rank, each in enumerate(ranks.all_gather(place)) if each == place]
        with explained(self._damaged, "Use another copy."):
            for shard in self._shards[peers.index(ranks.rank) :: len(peers)]:
                if manifest.file_digest(self._folder / shard["name"]) != shard["sha256"]:
                    raise ValueError(
                        f"the checksum of {shard['name']} is wrong: it was changed, or is from "
                        "another save"
                    )

    def read(self, saved: Tensor) -> Tensor:
        if saved in self._sparse:
            indices, values = map(self.read, self._sparse[saved])
            return torch.sparse_coo_tensor(
                indices, values, saved.shape, check_invariants=True, is_coalesced=True
            )
        full = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        self.read_into(full, saved, [0] * full.ndim)
        return full

    def read_into(self, out: Tensor, saved: Tensor, offsets: Sequence[int]) -> None:
        from safetensors import safe_open

        name, ends = self._names[saved], list(map(operator.add, offsets, out.shape))
        remedy = "It changed while it was read, so the objects may be partly loaded. Load it again."
        for shard in self._holders[name]:
            held = shard["chunks"][name]
            starts = list(map(max, offsets, held["offsets"]))
            stops = map(min, ends, map(operator.add, held["offsets"], held["sizes"]))
            sizes = _minus(stops, starts)
            if all(size > 0 for size in sizes):
                # Opened for each block, as the mapped pages count as memory until it is closed.
                path = self._folder / shard["name"]
                with explained(self._damaged, remedy), safe_open(path, "pt") as file:
                    block = part_of(file.get_tensor(name), _minus(starts, held["offsets"]), sizes)
                    part_of(out, _minus(starts, offsets), sizes).copy_(block)

    # Any: as the manifest has them.
    def _placeholder(self, kind: str, parts: Sequence[Any]) -> Tensor:
        if kind == "sparse":
            indices, values, shape = parts
            tensor = torch.empty(shape, dtype=values.dtype, layout=torch.sparse_coo, device="meta")
            self._sparse[tensor] = indices, values
            return tensor
        name, shape, dtype = parts
        if not manifest.is_filled(name, shape, self._holders[name]):
            raise ValueError(f"the shards of {name} do not fill the shape {tuple(shape)}")
        self._names[tensor := torch.empty(shape, dtype=dtype, device="meta")] = name
        return tensor


def _minus(left: Iterable[int], right: Iterable[int]) -> list[int]:
    return list(map(operator.sub, left, right))
