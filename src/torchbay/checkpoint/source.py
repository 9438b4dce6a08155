"""An open checkpoint of either format, whose tensors are read only when they are needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from torchbay.errors import CheckpointError

VERSION_KEY = "format_version"
#: Holds the random states, the loss scale, and what is known of optimizers and schedulers.
RUN_KEY = "torchbay"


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
