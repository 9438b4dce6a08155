"""The half of `Worker` that talks to the other ranks."""

import contextlib
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Literal, TypeVar

import torch

from torchbay.core.options import whole_number
from torchbay.distributed.autograd import TensorInfo, gather_with_gradients
from torchbay.distributed.dtensors import full_tensor
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group
from torchbay.distributed.serialization import pack, pack_without_graph, unpack
from torchbay.errors import ContractError, MisconfigurationException

T = TypeVar("T")

_OPS = ("mean", "sum", "min", "max")


class CommonRefusal(MisconfigurationException):
    """Every rank raises it together, between two steps, so a checkpoint can still be saved."""


class Collectives:
    """This rank's place in a run, and the calls that all ranks make together."""

    def __init__(self, device: torch.device, group: Group, fillers: Fillers) -> None:
        self._device, self._group, self._fillers = device, group, fillers
        self._gathers = 0

    @property
    def device(self) -> torch.device:
        """This worker's device."""
        return self._device

    @property
    def rank(self) -> int:
        """This worker's number among the workers on all machines, from 0."""
        return self._group.rank

    @property
    def local_rank(self) -> int:
        """This worker's number among the workers on its machine, from 0."""
        return self._group.local_rank

    @property
    def world_size(self) -> int:
        """How many workers there are, on all machines."""
        return self._group.size

    @property
    def distributed_backend(self) -> str | None:
        """The distributed backend's name, such as ``"nccl"``; ``None`` without a process group."""
        return self._group.backend

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self._group.rank == 0

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self._group.barrier()

    def all_reduce(
        self, tensor: torch.Tensor, op: Literal["mean", "sum", "min", "max"] = "mean"
    ) -> torch.Tensor:
        """Combine the ranks' tensors into a new one, outside autograd."""
        given: object = tensor
        if not isinstance(given, torch.Tensor):
            raise ContractError(
                f"all_reduce({given!r}): this takes a tensor. Wrap it in torch.tensor, or use "
                "sync_metrics or all_gather."
            )
        if op not in _OPS:
            raise MisconfigurationException(f"op={op!r} is unknown. Use one of: {', '.join(_OPS)}.")
        own = full_tensor(tensor.detach()).clone(memory_format=torch.contiguous_format)
        if own.dtype == torch.bool and op in ("mean", "sum"):
            own = own.long()
        if op == "mean":
            return self._group.reduce(own, "sum") / self.world_size
        return self._group.reduce(own, op)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. Values must be picklable, and tensors may differ in shape.

        Tensors that require gradients carry them back to their ranks, even from inside a container.
        Either all ranks or none must then backpropagate through the result.
        """
        if self._group.backend is None:
            return [value]
        packed, own = pack_without_graph("The value given to all_gather", value)
        message = pickle.dumps((packed, [TensorInfo.of(each) for each in own]))
        values, infos = zip(*map(pickle.loads, self._group.gather(message)), strict=True)
        tensors: list[list[torch.Tensor]] = [[] for _ in values]
        if any(infos):
            self._gathers += 1
            tag = f"all_gather number {self._gathers}"
            tensors = gather_with_gradients(own, infos, self._group, self._device, tag)
            if own and own[0].numel() and self._fillers.is_in_use():
                tensors[self.rank][0].register_hook(_refuse_filler)  # type: ignore[no-untyped-call]
        return [
            unpack(each, self._device, held) for each, held in zip(values, tensors, strict=True)
        ]

    def broadcast(self, value: T, src: int = 0) -> T:
        """The value that rank `src` gave."""
        if whole_number("src", src, least=0) >= self.world_size:
            raise MisconfigurationException(
                f"src={src}: this must be a rank. Pass one from 0 to {self.world_size - 1}."
            )
        if self._group.backend is None:
            return value
        own = pack("The value given to broadcast", value) if self.rank == src else b""
        packed = self._group.broadcast(own, src)
        received: T = value if self.rank == src else unpack(packed, self._device)
        return received

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block, and then the others do. Make no collective call inside."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()

    def sync_metrics(
        self, metrics: Mapping[str, float | torch.Tensor], *, weight: float = 1.0
    ) -> dict[str, float]:
        """Each metric's mean over the ranks that gave it, weighted by each rank's `weight`."""
        if not 0 <= weight < math.inf:
            raise MisconfigurationException(
                f"weight={weight!r}: this must be finite and not negative. Pass a sample count."
            )
        own = {name: as_float(name, value) for name, value in metrics.items()}
        shares = [share for share in self.all_gather((own, float(weight))) if share[1]]
        if not shares:
            raise MisconfigurationException(
                "weight=0 on every rank leaves nothing to average. Give some rank a weight."
            )
        means = {}
        for name in dict.fromkeys(name for values, _ in shares for name in values):
            given = [(values[name], share) for values, share in shares if name in values]
            total = sum(share for _, share in given)
            means[name] = sum(value * (share / total) for value, share in given)
        return means


def _refuse_filler(gradient: torch.Tensor) -> None:
    raise MisconfigurationException(
        "This rank has run out of data and repeats a batch, which all_gather would put into the "
        "other ranks' loss. Pass drop_last=True to the DataLoader, or gather only the first "
        "loader.samples rows."
    )


def as_float(name: str, value: object) -> float:
    """Read a metric back from its device."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1:
            return float(full_tensor(value.detach()))
    elif hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value.__float__())
    shape = getattr(value, "shape", None)
    shown = repr(value) if shape is None else f"of shape {tuple(shape)}"
    raise ContractError(
        f"The metric {name!r} is {shown}, but a metric is one number. Take its mean over the batch."
    )
