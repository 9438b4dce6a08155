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
    buffers: frozenset[tuple[nn.Module, str]] = frozenset()

    @classmethod
    def of(cls, model: nn.Module) -> "Inventory":
        parameters = {id(each): each for each in model.parameters()}
        modules = frozenset(model.modules())
        buffers = frozenset((each, name) for each in modules for name in each._buffers)  # noqa: SLF001
        return cls(parameters, modules, buffers)

    def new_parameters(self, model: nn.Module) -> list[Tensor]:
        return [each for each in model.parameters() if id(each) not in self.parameters]

    def new_buffers(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        """By name. In a module that is not new, a non-persistent one is taken for a cache."""
        return [
            (f"{type(module).__name__}.{name}", buffer)
            for module in model.modules()
            for name, buffer in module._buffers.items()  # noqa: SLF001
            if (module, name) not in self.buffers and buffer is not None
            if module not in self.modules or name not in module._non_persistent_buffers_set  # noqa: SLF001
        ]

    def new_tensors(self, model: nn.Module) -> list[Tensor]:
        buffers = dict.fromkeys(each for _, each in self.new_buffers(model))
        return [*self.new_parameters(model), *buffers]

    def is_outdated(self, model: nn.Module) -> bool:
        """Whether anything has been added. This runs at each step, so it is one quick walk."""
        for module in model.modules():
            for each in module._parameters.values():  # noqa: SLF001
                if each is not None and id(each) not in self.parameters:
                    return True
            for name in module._buffers:  # noqa: SLF001
                if (module, name) not in self.buffers:
                    return True
        return False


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
