"""Taking the state out of an object, and reading saved tensors into the layout of live ones."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from torchbay.checkpoint.source import Source
from torchbay.checkpoint.trees import KeyPath, map_tensors, tensors_in
from torchbay.distributed.dtensors import (
    empty_like,
    full_tensor,
    is_in_blocks,
    is_sharded,
    local_block,
    split_like,
)


# Any, throughout: a state holds whatever its owner put there.
@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def on_host(value: Any, *, keep: bool = True) -> Any:
    """Plain data with whole tensors on the host. Ranks that will not `keep` it only help."""

    def gather(tensor: Tensor, at: KeyPath) -> Tensor | None:
        whole = full_tensor(tensor.detach())
        if not keep:
            return None
        whole = whole.cpu()
        # A slice would take its whole storage along.
        is_slice = _is_dense(whole) and whole.untyped_storage().nbytes() > whole.nbytes
        return whole.clone() if is_slice else whole

    return map_tensors(value, gather)


def tensor_mismatches(name: str, tensor: Tensor, saved: object) -> Iterator[str]:
    if not isinstance(saved, Tensor):
        yield f"{name} is a tensor, but in the file a {type(saved).__name__}"
    elif saved.shape != tensor.shape:
        yield f"{name} has the shape {tuple(tensor.shape)}, but in the file {tuple(saved.shape)}"


def read_like(source: Source, saved: Tensor, pattern: object, *, in_place: bool) -> Tensor:
    """A saved tensor, placed and sharded like `pattern` if that has its shape, or else whole.

    With `in_place`, it is read into the pattern's own memory where that can be done.
    """
    if not isinstance(pattern, Tensor) or nn.parameter.is_lazy(pattern) or pattern.is_meta:
        return source.read(saved)
    has_blocks = is_in_blocks(pattern) and (is_sharded(pattern) or _is_dense(pattern))
    if not (has_blocks and _is_dense(saved) and saved.shape == pattern.shape):
        return split_like(source.read(saved), pattern)
    out = pattern if in_place else empty_like(pattern, saved.dtype)
    block = local_block(out)
    if block.tensor.numel():
        source.read_into(block.tensor, saved, block.offsets)
    return out


def read_whole(source: Source, saved: Any) -> Any:
    return map_tensors(saved, lambda tensor, _: source.read(tensor))


def read_state(source: Source, saved: Any, current: object) -> Any:
    """The state for any other object: on the host, but sharded where its `current` one is."""
    sharded = {at: each for at, each in tensors_in(current).items() if is_sharded(each)}
    return map_tensors(
        saved, lambda each, at: read_like(source, each, sharded.get(at), in_place=False)
    )


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_quantized and not tensor.is_nested
