"""Giving every rank the same weights to start from, also in layers that come later."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor, nn

from torchbay.distributed.broadcast import is_dense
from torchbay.distributed.groups import Group
from torchbay.distributed.serialization import pack, unpack
from torchbay.errors import MisconfigurationException


@attrs.frozen
class Inventory:
    """What a model held when it was last prepared."""

    #: By id. Holding them keeps their ids from being reused.
    parameters: dict[int, nn.Parameter] = attrs.Factory(dict)
    modules: frozenset[nn.Module] = frozenset()

    @classmethod
    def of(cls, model: nn.Module) -> "Inventory":
        return cls({id(each): each for each in model.parameters()}, frozenset(model.modules()))

    def new_parameters(self, model: nn.Module) -> list[Tensor]:
        return [each for each in model.parameters() if id(each) not in self.parameters]

    def new_tensors(self, model: nn.Module) -> list[Tensor]:
        modules = (each for each in model.modules() if each not in self.modules)
        buffers = dict.fromkeys(b for each in modules for b in each.buffers(recurse=False))
        return [*self.new_parameters(model), *buffers]


@torch.no_grad()
def start_equal(
    model: nn.Module, tensors: Sequence[Tensor], group: Group, device: torch.device
) -> None:
    """Overwrite those tensors of the model with rank 0's."""
    if group.size == 1:
        return
    name = type(model).__name__
    if any(map(nn.parameter.is_lazy, tensors)):
        raise MisconfigurationException(
            f"The {name} has lazy parameters, which cannot be copied to other ranks. Call it once "
            "on a batch first."
        )
    layout = repr([(tuple(t.shape), t.dtype, t.requires_grad, is_dense(t)) for t in tensors])
    for rank, theirs in enumerate(group.gather(layout.encode())):
        if theirs != layout.encode():
            raise MisconfigurationException(
                f"The {name} of rank {group.rank} differs from that of rank {rank} in its "
                "tensors' shapes or types. Build the same model on every rank."
            )
    group.broadcast_tensors([each for each in tensors if is_dense(each)])
    if others := [each for each in tensors if not is_dense(each)]:
        own = pack(f"A buffer of the {name}", [] if group.rank else [t.cpu() for t in others])
        for tensor, value in zip(others, unpack(group.broadcast(own, 0)), strict=True):
            if tensor.layout == torch.strided:
                tensor.data = value.to(device)
            elif group.rank:
                torch.utils.swap_tensors(tensor, value.to(device))  # type: ignore[no-untyped-call]
