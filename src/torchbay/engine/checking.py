"""Checking that what an optimizer trains is what was prepared."""

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.core.messages import warn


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
            for each in module.parameters(recurse=False):
                if id(each) not in self.parameters:
                    return True
            for name in module._buffers:  # noqa: SLF001
                if (module, name) not in self.buffers:
                    return True
        return False


def warn_of_strays(optimizer: Optimizer, unknown: list[Tensor]) -> None:
    if strays := [each for each in unknown if each.grad is not None]:
        warn(
            f"The {type(optimizer).__name__} trains {len(strays)} parameter(s) outside every "
            f"prepared model, one of shape {tuple(strays[0].shape)}. torchbay does not "
            "average their gradients. Put them in a module, and prepare that."
        )
