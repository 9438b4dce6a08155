"""An open checkpoint of either format, and reading its tensors into the layout of live ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from torchbay.core.messages import describe_error
from torchbay.distributed.dtensors import (
    empty_like,
    full_tensor,
    is_in_blocks,
    is_sharded,
    local_block,
    split_like,
)
from torchbay.distributed.trees import KeyPath, map_tensors, tensors_by_path
from torchbay.errors import CheckpointError

VERSION_KEY = "format_version"
#: Holds the random states, the loss scale, and what is known of optimizers and schedulers.
RUN_KEY = "torchbay"
#: Where a model's state dict has its layers' versions.
VERSIONS_ATTRIBUTE = "_metadata"


class Source(Protocol):
    # Any: a checkpoint holds whatever its writer put there.
    @property
    def contents(self) -> dict[str, Any]:
        """All that was saved. Of its tensors, only the shapes and types may be used directly."""

    @property
    def identity(self) -> str:
        """The same for copies of one checkpoint, and different for another."""

    def read(self, saved: Tensor) -> Tensor:
        """All of a saved tensor, in host memory of its own."""

    def read_into(self, out: Tensor, saved: Tensor, offsets: Sequence[int]) -> None:
        """Fill `out` with the part of a saved dense tensor that starts at `offsets`."""


@contextlib.contextmanager
def explained(problem: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of those kinds, or else of any, into a `CheckpointError`."""
    caught = kinds or (Exception,)
    try:
        yield
    except CheckpointError:
        raise
    except caught as error:
        cause: BaseException = error
        while isinstance(cause, RuntimeError) and cause.__context__:  # torch's, over the system's.
            cause = cause.__context__
        reason = describe_error(cause if isinstance(cause, OSError) else error)
        raise CheckpointError(f"{problem} ({reason}). {remedy}") from error


def require_known_version(path: Path, version: object, newest: int) -> None:
    if type(version) is int and version > newest:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than the {newest} that "
            "this torchbay reads. Upgrade torchbay."
        )


def part_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        if size != tensor.shape[dim]:
            tensor = tensor.narrow(dim, offset, size)
    return tensor


# Any, throughout: a state holds whatever its owner put there.
@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def on_host(value: Any, *, keep: bool = True) -> Any:
    """Plain data with full tensors on the host. Without `keep`, a rank only joins the gathers."""

    def gather(tensor: Tensor, at: KeyPath) -> Tensor | None:
        full = full_tensor(tensor.detach())
        if not keep:
            return None
        full = full.cpu()
        # A slice would take its full storage along.
        is_slice = _is_dense(full) and full.untyped_storage().nbytes() > full.nbytes
        return full.clone() if is_slice else full

    return map_tensors(value, gather)


def tensor_mismatches(name: str, tensor: Tensor, saved: object) -> Iterator[str]:
    if not isinstance(saved, Tensor):
        yield f"{name} is a tensor, but the checkpoint has a {type(saved).__name__}"
    elif saved.shape != tensor.shape:
        shape, saved_shape = tuple(tensor.shape), tuple(saved.shape)
        yield f"{name} has the shape {shape}, but the checkpoint has {saved_shape}"


def read_like(source: Source, saved: Tensor, template: object, *, in_place: bool) -> Tensor:
    """A saved tensor, placed and sharded like `template` if the shapes match, or else in full.

    With `in_place`, it is read into the template's own memory where that can be done.
    """
    if not isinstance(template, Tensor) or nn.parameter.is_lazy(template) or template.is_meta:
        return source.read(saved)
    has_blocks = is_in_blocks(template) and (is_sharded(template) or _is_dense(template))
    if not (has_blocks and _is_dense(saved) and saved.shape == template.shape):
        return split_like(source.read(saved), template)
    out = template if in_place else empty_like(template, saved.dtype)
    block = local_block(out)
    if block.tensor.numel():
        source.read_into(block.tensor, saved, block.offsets)
    return out


def read_whole(source: Source, saved: Any) -> Any:
    return map_tensors(saved, lambda tensor, _: source.read(tensor))


def read_state(source: Source, saved: Any, current: object) -> Any:
    """The state for any other object: on the host, but sharded where its `current` one is."""
    sharded = {at: each for at, each in tensors_by_path(current).items() if is_sharded(each)}
    return map_tensors(
        saved, lambda each, at: read_like(source, each, sharded.get(at), in_place=False)
    )


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_quantized and not tensor.is_nested
