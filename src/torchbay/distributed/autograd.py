"""Collectives that gradients flow back through."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from torchbay.distributed.groups import Group
from torchbay.errors import MisconfigurationException


@attrs.frozen
class TensorInfo:
    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorInfo":
        return cls(tensor.shape, tensor.dtype, tensor.is_cpu)


def sum_over_ranks(tensor: Tensor, group: Group, tag: str | None = None) -> Tensor:
    """With a `tag`, the backward pass first checks that every rank has come to the same sum."""
    total: Tensor = _SumOverRanks.apply(tensor, group, tag)  # type: ignore[no-untyped-call]
    return total


def gather_with_gradients(
    own: Sequence[Tensor],
    by_rank: Sequence[Sequence[TensorInfo]],
    group: Group,
    device: torch.device,
    tag: str,
) -> list[list[Tensor]]:
    """Every rank's tensors. Each one's gradient is summed over the ranks, and goes to its owner."""
    gathered: list[dict[int, Tensor]] = [{} for _ in by_rank]
    kinds = dict.fromkeys((each.dtype, each.is_cpu) for each in itertools.chain(*by_rank))
    for dtype, is_cpu in kinds:
        places = [
            (rank, at, info.shape)
            for rank, theirs in enumerate(by_rank)
            for at, info in enumerate(theirs)
            if (info.dtype, info.is_cpu) == (dtype, is_cpu)
        ]
        # A rank that brings no tensor has to take part in the backward pass all the same.
        anchor = torch.zeros(0, dtype=dtype, device="cpu" if is_cpu else device, requires_grad=True)
        parts = [
            own[at].reshape(-1) if rank == group.rank else anchor.new_zeros(shape.numel())
            for rank, at, shape in places
        ]
        # As a sum with zeros, which any group can do, and which takes any mix of shapes.
        total = sum_over_ranks(torch.cat([anchor, *parts]), group, f"{tag} ({dtype})")
        pieces = total.split([len(each) for each in parts])  # type: ignore[no-untyped-call]
        for (rank, at, shape), piece in zip(places, pieces, strict=True):
            gathered[rank][at] = piece.view(shape).clone()
    return [[theirs[at] for at in sorted(theirs)] for theirs in gathered]


# Any: torch leaves a function's context untyped.
class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str | None) -> Tensor:
        ctx.group, ctx.tag = group, tag
        return group.reduce(tensor.clone(memory_format=torch.contiguous_format), "sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        tags = ctx.group.gather(ctx.tag.encode()) if ctx.tag else []
        if len(set(tags)) > 1:
            raise MisconfigurationException(
                f"Rank {ctx.group.rank} backpropagates through {ctx.tag}, and another rank does "
                "not. Use the same gathered tensors in every rank's loss, or detach them first."
            )
        return sum_over_ranks(gradient, ctx.group, ctx.tag), None, None
