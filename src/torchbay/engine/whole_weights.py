"""Showing code a sharded model's weights whole, one at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from torchbay.distributed.dtensors import full_tensor, is_sharded, split_like
from torchbay.distributed.groups import Group
from torchbay.distributed.trees import map_leaves

# These need no values.
_DESCRIBING = {"dim", "numel", "size", "nelement", "is_floating_point", "element_size", "__hash__"}


class WholeWeights(TorchFunctionMode):
    """Inside, an operation on a sharded weight acts on a gathered copy, which is split later.

    So an initializer draws what it would on one device. On the shards themselves, every rank of a
    CPU mesh would draw the same numbers, and a write through an index would be lost.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        #: By the id of the sharded weight: that weight, and its gathered copy.
        self._open: dict[int, tuple[Tensor, Tensor]] = {}

    # Any: torch's hook for extension is untyped, and passes on whatever it gets.
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            if "Tensor.data." not in (resolve_name(func) or "") and not self._is_view(func):
                return func(*args, **kwargs)
            if name == "__set__" and is_sharded(args[0]):
                self._gathered(args[0]).copy_(args[1])
                return None
        elif name in _DESCRIBING or name == "requires_grad_":
            return func(*args, **kwargs)
        args, kwargs = map_leaves((args, kwargs), lambda each, _: self._gathered(each), is_sharded)
        return func(*args, **kwargs)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if error is None:
            self._write_back(list(self._open))

    @staticmethod
    def _is_view(func: Any) -> bool:
        return getattr(func.__self__, "__name__", "") in ("T", "mT", "H", "mH", "real", "imag")

    def _gathered(self, value: Tensor) -> Tensor:
        if id(value) not in self._open:
            self._write_back([key for key, (_, t) in self._open.items() if not _is_held(t)])
            self._open[id(value)] = value, full_tensor(value.detach()).clone()
        return self._open[id(value)][1].detach()

    @torch.no_grad()
    def _write_back(self, keys: list[int]) -> None:
        for key in keys:
            weight, whole = self._open.pop(key)
            self._group.broadcast_tensors([whole])  # The ranks' random numbers may have diverged.
            weight.copy_(split_like(whole, weight))


def _is_held(tensor: Tensor) -> bool:
    """Whether another tensor shares its memory, and so may still write to it."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # noqa: SLF001
