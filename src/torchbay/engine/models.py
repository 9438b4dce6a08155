"""Moving a model on a device where ``Module.to`` makes new parameters.

Those would lack the old ones' ties, hooks and attributes.
"""

import contextlib
from collections.abc import Iterator, MutableMapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torchbay.distributed.dtensors import dress, is_sharded, own_attributes
from torchbay.errors import ContractError

#: What has replaced each parameter in this run, for the other models that share it.
successors: MutableMapping[Tensor, Tensor] = WeakTensorKeyDictionary()


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ContractError(
            f"model={model!r}: a model must be an instance of torch.nn.Module. Build one and "
            "pass that."
        )


def move_model(model: nn.Module, device: torch.device) -> None:
    with keeping_parameters(model):
        model.to(device)


@contextlib.contextmanager
def keeping_parameters(model: nn.Module) -> Iterator[None]:
    """Around a conversion, after which ties, hooks and attributes are as they were."""
    for module, name, tensor in list(tensor_slots(model)):
        if tensor in successors:
            setattr(module, name, successors[tensor])
    slots = list(tensor_slots(model))
    attributes = {id(each): own_attributes(each) for each in model.parameters()}
    yield
    moved: dict[int, Tensor] = {}
    for module, name, old in slots:
        new = moved.setdefault(id(old), getattr(module, name))
        if new is not getattr(module, name):
            setattr(module, name, new)
        elif id(old) in attributes and not is_sharded(new):
            dress(new, attributes[id(old)], old)
            if new is not old:
                successors[old] = new


def tensor_slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for members in (module.named_parameters, module.named_buffers):
            for name, tensor in members(recurse=False, remove_duplicate=False):
                yield module, name, tensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
