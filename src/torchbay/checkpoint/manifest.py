"""The manifest of a sharded checkpoint. Replacing it commits a save."""

import hashlib
import json
from pathlib import Path
from typing import Any

import attrs

from torchbay.checkpoint.states import VERSION_KEY, require_known_version
from torchbay.checkpoint.storage import (
    LARGEST_MANIFEST,
    MANIFEST,
    MANIFEST_FORMAT,
    read_manifest_text,
    replacing,
)

FORMAT_VERSION = 1
#: What reading a manifest raises if it is not as it was written.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def _require_plain_name(owner: object, field: object, name: str) -> None:
    if name in ("", "..") or Path(name).name != name:
        raise ValueError(f"{name!r} is not the name of a file in the checkpoint")


@attrs.frozen
class Chunk:
    """The block of a tensor that one shard holds."""

    offsets: list[int]
    sizes: list[int]


@attrs.frozen
class Shard:
    """One safetensors file."""

    name: str = attrs.field(validator=_require_plain_name)
    size: int
    sha256: str
    #: By the names of their tensors.
    chunks: dict[str, Chunk]


@attrs.frozen
class Manifest:
    #: Where the shards are, beside the manifest. Each save has a folder of its own.
    folder: str = attrs.field(validator=_require_plain_name)
    shards: list[Shard]
    #: Any: all that was saved but the tensors' values, as `encoding` writes it.
    contents: Any

    def write(self, path: Path) -> None:
        body = {**attrs.asdict(attrs.evolve(self, contents=None)), "contents": self.contents}
        head = {"format": MANIFEST_FORMAT, VERSION_KEY: FORMAT_VERSION, "sha256": _digest(body)}
        if len(text := json.dumps(head | body).encode()) > LARGEST_MANIFEST:
            raise ValueError(f"its plain data takes over {LARGEST_MANIFEST} bytes; use tensors")
        with replacing(path / MANIFEST) as file:
            file.write(text)


def read_manifest(path: Path) -> Manifest:
    body = json.loads(read_manifest_text(path))
    if not isinstance(body, dict) or body.pop("format", None) != MANIFEST_FORMAT:
        raise ValueError(f"its {MANIFEST} is not torchbay's")
    version = body.pop(VERSION_KEY)
    require_known_version(path, version, FORMAT_VERSION)
    if body.pop("sha256") != _digest(body) or version != FORMAT_VERSION:
        raise ValueError(f"the checksum of {MANIFEST} is wrong")
    return Manifest(body["folder"], [_shard(each) for each in body["shards"]], body["contents"])


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _shard(data: dict[str, Any]) -> Shard:
    chunks = {name: Chunk(each["offsets"], each["sizes"]) for name, each in data["chunks"].items()}
    return Shard(data["name"], data["size"], data["sha256"], chunks)


def _digest(body: object) -> str:
    # Of the data and not of the text, which an editor or git may have reformatted.
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
