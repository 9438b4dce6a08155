"""Moving a model without parting its tied weights."""

from collections.abc import Iterator

import torch
from torch import nn

from torchbay.errors import ContractError


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ContractError(
            f"model={model!r}: a model must be an instance of torch.nn.Module. Build one and "
            "pass that."
        )


def move_model(model: nn.Module, device: torch.device) -> None:
    """Like ``model.to``, which on some devices makes two parameters of a shared one."""
    ties = [(module, name, id(tensor)) for module, name, tensor in tensor_slots(model)]
    model.to(device)
    moved: dict[int, torch.Tensor] = {}
    for module, name, tie in ties:
        tensor = getattr(module, name)
        if moved.setdefault(tie, tensor) is not tensor:
            setattr(module, name, moved[tie])


def move_keeping_parameters(model: nn.Module, device: torch.device) -> None:
    """As `move_model`, and an optimizer that was built earlier still trains the model."""
    before = [slot for slot in tensor_slots(model) if isinstance(slot[2], nn.Parameter)]
    move_model(model, device)
    swapped: set[int] = set()
    for module, name, original in before:
        if (current := getattr(module, name)) is not original:
            if id(original) not in swapped:
                torch.utils.swap_tensors(original, current)  # type: ignore[no-untyped-call]
                swapped.add(id(original))
            setattr(module, name, original)


def tensor_slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    for module in model.modules():
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(recurse=False, remove_duplicate=False):
                yield module, name, tensor
