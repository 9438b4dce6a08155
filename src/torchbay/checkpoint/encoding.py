"""Plain data as JSON, with the types that JSON lacks, so that a state comes back as it was.

A value that JSON has no form for is an object with one key, which names its type.
"""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import Tensor

from torchbay.core.messages import qualified_name

# Any, throughout: both sides are data of any shape.
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_BINARY: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
#: Where a model's state dict has its layers' versions.
VERSIONS_ATTRIBUTE = "_metadata"


@attrs.frozen
class Stored:
    """Stands for a dense tensor whose values are in the shards."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@attrs.frozen
class StoredSparse:
    """Stands for a sparse tensor in torch's coordinate layout."""

    indices: Stored
    values: Stored
    shape: tuple[int, ...]


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return _encode_all(value)
    if kind in _SEQUENCES.values():
        return {kind.__name__: _encode_all(value)}
    if kind in _MAPPINGS.values():
        if (versions := getattr(value, VERSIONS_ATTRIBUTE, None)) is not None:
            return {"state_dict": _encode_all([collections.OrderedDict(value), versions])}
        return {kind.__name__: [_encode_all(pair) for pair in value.items()]}
    if kind in _BINARY.values():
        return {kind.__name__: value.hex()}
    if kind is complex:
        return {"complex": _encode_all([value.real, value.imag])}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value).removeprefix("torch.")}
    if kind is Stored:
        return {"tensor": _encode_all([value.name, list(value.shape), value.dtype])}
    if kind is StoredSparse:
        return {"sparse": _encode_all([value.indices, value.values, list(value.shape)])}
    raise TypeError(f"it would need code to load: {qualified_name(kind)}")


def _encode_all(values: Iterable[Any]) -> list[Any]:
    return [encode(each) for each in values]


def decode(data: Any, placeholder: Callable[[Stored | StoredSparse], Tensor]) -> Any:
    """The value that was encoded, with a placeholder for each of its tensors."""
    if isinstance(data, list):
        return [decode(each, placeholder) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, encoded),) = data.items()
    if kind == "tensor":
        return placeholder(_stored(data))
    if kind == "sparse":
        return placeholder(
            StoredSparse(_stored(encoded[0]), _stored(encoded[1]), tuple(encoded[2]))
        )
    parts = decode(encoded, placeholder)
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


def _stored(data: Any) -> Stored:
    name, shape, dtype = data["tensor"]
    return Stored(name, tuple(shape), _dtype(dtype["dtype"]))


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no type {name!r}")
    return dtype
