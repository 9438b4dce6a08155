"""Moving a model without parting its tied weights, and giving it back as it was lent."""

import contextlib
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
    ties = [(module, name, id(tensor)) for module, name, tensor in _slots(model)]
    model.to(device)
    moved: dict[int, torch.Tensor] = {}
    for module, name, tie in ties:
        tensor = getattr(module, name)
        if moved.setdefault(tie, tensor) is not tensor:
            setattr(module, name, moved[tie])


def move_keeping_parameters(model: nn.Module, device: torch.device) -> None:
    """As `move_model`, and an optimizer that was built earlier still trains the model."""
    before = [slot for slot in _slots(model) if isinstance(slot[2], nn.Parameter)]
    move_model(model, device)
    swapped: set[int] = set()
    for module, name, original in before:
        if (current := getattr(module, name)) is not original:
            if id(original) not in swapped:
                torch.utils.swap_tensors(original, current)  # type: ignore[no-untyped-call]
                swapped.add(id(original))
            setattr(module, name, original)


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """On exit the model keeps its new values, in its old parameters, devices and modes."""
    homes = [(module, name, tensor, tensor.device) for module, name, tensor in _slots(model)]
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, name, original, device in homes:
            current = getattr(module, name, None)
            if current is None:
                continue
            if not isinstance(original, nn.Parameter) and _form(current) != _form(original):
                setattr(module, name, current.to(device))
            elif current is not original or current.device != device:
                gradient = original.grad if current is original else None
                original.grad = None
                original.data = current.detach().to(device)
                original.grad = None if gradient is None else gradient.to(device)
                setattr(module, name, original)
        known = {(id(module), name) for module, name, *_ in homes}
        for module, name, tensor in list(_slots(model)) if homes else ():
            if (id(module), name) not in known and not isinstance(tensor, nn.Parameter):
                setattr(module, name, tensor.to(homes[0][3]))  # A buffer that was added.
        for module, was_training in modes:
            module.training = was_training


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout


def _slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    for module in model.modules():
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(recurse=False, remove_duplicate=False):
                yield module, name, tensor
