"""The manifest of a sharded checkpoint. Replacing it commits a save.

It holds plain data as JSON. A value that JSON has no form for is an object with one key, which
names its type, so that a state comes back as it was.
"""

import collections
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import attrs
import torch
from torch import Tensor

from torchbay.checkpoint import storage
from torchbay.checkpoint.states import VERSION_KEY, VERSIONS_ATTRIBUTE, require_known_version
from torchbay.core.messages import qualified_name

FORMAT_VERSION = 1

# Any, throughout: both sides are data of any shape.
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_BINARY: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


class Chunk(TypedDict):
    """The block of a tensor that one shard holds."""

    offsets: list[int]
    sizes: list[int]


class Shard(TypedDict):
    """One safetensors file."""

    name: str
    size: int
    sha256: str
    #: By the names of their tensors.
    chunks: dict[str, Chunk]


class Manifest(TypedDict):
    #: Where the shards are, beside the manifest. Each save has a folder of its own.
    folder: str
    shards: list[Shard]
    #: Any: all that was saved but the tensors' values, as `encode` writes it.
    contents: Any


def write_manifest(path: Path, manifest: Manifest) -> None:
    head = {"format": storage.MANIFEST_FORMAT, VERSION_KEY: FORMAT_VERSION}
    text = json.dumps({**head, "sha256": _digest(manifest), **manifest}).encode()
    if len(text) > storage.LARGEST_MANIFEST:
        raise ValueError(f"its plain data takes over {storage.LARGEST_MANIFEST} bytes; use tensors")
    with storage.replacing(path / storage.MANIFEST) as file:
        file.write(text)


def read_manifest(path: Path) -> Manifest:
    body = json.loads(storage.read_manifest_text(path))
    if not isinstance(body, dict) or body.pop("format", None) != storage.MANIFEST_FORMAT:
        raise ValueError(f"its {storage.MANIFEST} is not torchbay's")
    version = body.pop(VERSION_KEY)
    require_known_version(path, version, FORMAT_VERSION)
    if body.pop("sha256") != _digest(body) or version != FORMAT_VERSION:
        raise ValueError(f"the checksum of {storage.MANIFEST} is wrong")
    for name in (body["folder"], *(shard["name"] for shard in body["shards"])):
        if name in ("", "..") or Path(name).name != name:
            raise ValueError(f"{name!r} is not the name of a file in the checkpoint")
    return Manifest(folder=body["folder"], shards=body["shards"], contents=body["contents"])


def holders_by_name(shards: Sequence[Shard]) -> dict[str, list[Shard]]:
    """The shards that have a block of each tensor."""
    holders = collections.defaultdict(list)
    for shard in shards:
        for name in shard["chunks"]:
            holders[name].append(shard)
    return holders


def is_filled(name: str, shape: Sequence[int], holders: Sequence[Shard]) -> bool:
    """Blocks lie on a grid, and whatever they left out would be uninitialized memory."""
    if not math.prod(shape):
        return True
    chunks = [shard["chunks"][name] for shard in holders]
    cells, is_whole = 1, all(len(each["offsets"]) == len(shape) for each in chunks)
    for dim, length in enumerate(shape if is_whole else ()):
        spans = sorted({(c["offsets"][dim], c["offsets"][dim] + c["sizes"][dim]) for c in chunks})
        is_whole &= [0, *(end for _, end in spans)] == [*(start for start, _ in spans), length]
        cells *= len(spans)
    is_whole &= cells == len({tuple(each["offsets"]) for each in chunks})
    return is_whole and math.prod(shape) <= sum(shard["size"] for shard in holders)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digest(body: object) -> str:
    # Of the data and not of the text, which an editor or git may have reformatted.
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


@attrs.frozen
class Stored:
    """Stands for a tensor whose values are in the shards.

    A ``"tensor"`` has a name, a shape and a dtype. A ``"sparse"`` one, in torch's coordinate
    layout, has a tensor of indices, one of values, and a shape.
    """

    kind: str
    parts: list[object]


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return list(map(encode, value))
    if kind in _SEQUENCES.values():
        return {kind.__name__: encode(list(value))}
    if kind in _MAPPINGS.values():
        if (versions := getattr(value, VERSIONS_ATTRIBUTE, None)) is not None:
            return {"state_dict": encode([collections.OrderedDict(value), versions])}
        return {kind.__name__: encode(list(map(list, value.items())))}
    if kind in _BINARY.values():
        return {kind.__name__: value.hex()}
    if kind is complex:
        return {"complex": encode([value.real, value.imag])}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value).removeprefix("torch.")}
    if kind is Stored:
        return {value.kind: encode(value.parts)}
    raise TypeError(f"it would need code to load: {qualified_name(kind)}")


def decode(data: Any, placeholder: Callable[[str, Any], Tensor]) -> Any:
    """The value that was encoded, with a placeholder for each of its tensors."""
    if isinstance(data, list):
        return [decode(each, placeholder) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, encoded),) = data.items()
    parts = decode(encoded, placeholder)
    if kind in ("tensor", "sparse"):
        return placeholder(kind, parts)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(parts))
    if kind in _BINARY:
        return _BINARY[kind].fromhex(parts)
    if kind == "state_dict":
        setattr(parts[0], VERSIONS_ATTRIBUTE, parts[1])
        return parts[0]
    if kind == "complex":
        return complex(*parts)
    return {**_SEQUENCES, "float": float, "dtype": _dtype, "device": torch.device}[kind](parts)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no type {name!r}")
    return dtype
