"""Pinned memory, which is ordinary memory that is known to be pinned."""

import weakref

import torch

from torchbay.sim.libraries import implement

_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _pin(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    copy = tensor.clone()
    _pinned.add(copy.untyped_storage())
    return copy


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return tensor.untyped_storage() in _pinned


def register() -> None:
    implement(torch.ops.aten._pin_memory.default, _pin, "CPU")
    implement(torch.ops.aten.is_pinned.default, _is_pinned, "CPU")
