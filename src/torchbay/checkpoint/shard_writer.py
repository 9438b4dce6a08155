"""Saving a sharded checkpoint: each rank writes its own parts, and then rank 0 the manifest.

The shards have the layout of torch.distributed.checkpoint's HuggingFaceStorageWriter. That writer
is not used, because it builds each file in memory, and by default needs device streams wherever a
PrivateUse1 device is available.
"""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import torch
from torch import Tensor

from torchbay.checkpoint import manifest, storage
from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.locks import exclusive
from torchbay.checkpoint.manifest import Chunk, Manifest, Shard, Stored
from torchbay.distributed import dtensors
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.trees import KeyPath, map_tensors
from torchbay.errors import CheckpointError

# These bound what is copied from a device at once, and the header that each read parses.
_SHARD_BYTES = 64 << 20
_SHARD_TENSORS = 256


@attrs.frozen
class _Part:
    name: str
    tensor: Tensor
    offsets: Sequence[int]


def write_sharded(path: Path, contents: Mapping[str, object], ranks: Collectives) -> None:
    plan = _Plan(ranks.is_main)
    structure = map_tensors(contents, plan.add)
    with contextlib.ExitStack() as held:
        encoded, folder = None, path
        with agreed(ranks), storage.writing(path):
            if ranks.is_main:
                if plan.refused:
                    raise CheckpointError(
                        f"{path} was not written: a sharded checkpoint cannot hold "
                        f"{plan.refused[0]}. Convert it, or save a single file."
                    )
                encoded = manifest.encode(structure)
                folder = held.enter_context(_new_folder(path.resolve()))
        folder = ranks.broadcast(folder)
        with agreed(ranks), storage.writing(path):
            own = [
                _write_shard(folder / f"rank-{ranks.rank:05}-{number:05}.safetensors", parts)
                for number, parts in enumerate(_split_into_shards(plan.parts))
            ]
        shards = [shard for each in ranks.all_gather(own) for shard in each]
        with agreed(ranks), storage.writing(path):
            if ranks.is_main:
                _require_every_part(path, plan.shapes, shards)
                storage.sync(folder)
                storage.sync(root := folder.parent)
                manifest.write_manifest(
                    root, Manifest(folder=folder.name, shards=shards, contents=encoded)
                )
                if root != path.resolve():
                    storage.publish(root, path.resolve())
            held.close()  # Before another rank can go on to use the checkpoint.


class _Plan:
    """Names the tensors, and picks out the parts that this rank writes."""

    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self.parts: list[_Part] = []
        self.shapes: dict[str, Sequence[int]] = {}
        self.refused: list[str] = []

    def add(self, tensor: Tensor, at: KeyPath) -> Stored | None:
        tensor, name = tensor.detach(), ".".join(map(str, at))
        if not dtensors.is_in_blocks(tensor):
            tensor = dtensors.full_tensor(tensor)
        if tensor.layout == torch.sparse_coo:
            tensor = tensor.cpu().coalesce()
            indices = self._add_dense(tensor.indices(), f"{name}.indices")
            values = self._add_dense(tensor.values(), f"{name}.values")
            return Stored("sparse", [indices, values, list(tensor.shape)])
        if kind := _unstorable(tensor):
            self.refused.append(f"{name}, which is {kind}")
            return None
        return self._add_dense(tensor, name)

    def _add_dense(self, tensor: Tensor, name: str) -> Stored:
        while name in self.shapes:  # {"a.b": x, "a": {"b": y}}
            name += "'"
        self.shapes[name] = tensor.shape
        block = dtensors.local_block(tensor)
        is_writer = block.is_first_replica if dtensors.is_sharded(tensor) else self._is_main
        if is_writer and block.tensor.numel():
            self.parts.append(_Part(name, block.tensor, block.offsets))
        return Stored("tensor", [name, list(tensor.shape), tensor.dtype])


def _unstorable(tensor: Tensor) -> str | None:
    """What a tensor is, if safetensors has no form for it."""
    if tensor.is_quantized or tensor.dtype in (torch.complex32, torch.complex128):
        return f"a {tensor.dtype} tensor"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a nested tensor" if tensor.is_nested else f"a {tensor.layout} tensor"
    if not (
        type(tensor) is Tensor
        or dtensors.is_sharded(tensor)
        or dtensors.is_devices_subclass(tensor)
    ):
        return f"a {type(tensor).__name__}"
    return "on the meta device" if tensor.is_meta else None


def _split_into_shards(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    shard: list[_Part] = []
    size = 0
    for part in parts:
        if shard and (size + part.tensor.nbytes > _SHARD_BYTES or len(shard) == _SHARD_TENSORS):
            yield shard
            shard, size = [], 0
        shard.append(part)
        size += part.tensor.nbytes
    if shard:
        yield shard


def _write_shard(file: Path, parts: Sequence[_Part]) -> Shard:
    from safetensors.torch import save_file

    tensors, storages = {}, set()
    for part in parts:
        tensor = part.tensor.cpu().resolve_conj().resolve_neg().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses tied weights.
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[part.name] = tensor
    offsets = {part.name: {"saved_offsets": list(part.offsets)} for part in parts}
    header = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
    save_file(tensors, file, header)
    # safetensors makes files that only their owner can read. Some file systems have no modes.
    with contextlib.suppress(OSError):
        file.chmod(file.parent.stat().st_mode & 0o666)
    storage.sync(file)
    chunks = {p.name: Chunk(offsets=list(p.offsets), sizes=list(p.tensor.shape)) for p in parts}
    size, sha256 = file.stat().st_size, manifest.file_digest(file)
    return Shard(name=file.name, size=size, sha256=sha256, chunks=chunks)


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """A folder for the shards: inside the old checkpoint, or else inside a staged one."""
    with contextlib.ExitStack() as held:
        held.enter_context(exclusive(path.with_name(f".{path.name}.lock"), path))
        storage.require_ours(path, is_folder=True)
        root = path
        if storage.is_sharded_checkpoint(path):
            storage.remove_leftovers(path)
            _remove_unused_shards(path)
            held.callback(_remove_unused_shards, path)
        else:
            root = held.enter_context(storage.staging(path, is_folder=True))
        folder = root / f"shards-{uuid.uuid4().hex[:12]}"
        folder.mkdir()
        yield folder


def _remove_unused_shards(path: Path) -> None:
    """Remove the shards of earlier saves, and of those that failed or were killed."""
    # If the manifest is damaged, nothing tells which are in use. All stay until a save succeeds.
    with contextlib.suppress(Exception):
        storage.remove_shards(path, but=manifest.read_manifest(path)["folder"])


def _require_every_part(
    path: Path, shapes: Mapping[str, Sequence[int]], shards: Sequence[Shard]
) -> None:
    holders = manifest.holders_by_name(shards)
    for name in {**shapes, **holders}:
        if name not in shapes or not manifest.is_filled(name, shapes[name], holders[name]):
            raise CheckpointError(
                f"{path} was not written: the ranks' shards of {name} do not add up to one "
                "tensor. Every rank must save the same objects under the same keys."
            )
