"""Tensors that are split among the ranks."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(value: object) -> TypeGuard[DTensor]:
    # The module is slow to import, and nothing is sharded before somebody has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All of the tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def split_like(tensor: torch.Tensor, pattern: object) -> torch.Tensor:
    """This rank's part of a tensor that all ranks hold, if `pattern` is sharded."""
    if not is_sharded(pattern) or tensor.shape != pattern.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, pattern.device_mesh, pattern.placements, src_data_rank=None)
