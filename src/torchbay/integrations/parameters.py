"""Keeping a model's parameters through ``Module.to``, which frameworks call for themselves.

Where torch cannot change a parameter's device in place, it makes a new parameter. Then tied
weights are no longer tied, and an optimizer that was built earlier trains nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import dress, own_attributes
from torchbay.engine.models import keeping_parameters, successors, tensor_slots
from torchbay.errors import MisconfigurationException


def keep_parameters_on(device: torch.device, cleanups: contextlib.ExitStack) -> None:
    """Until `cleanups` closes, a model that is moved to `device` keeps its parameter objects."""
    # torch has no public way to ask any of this.
    on_host, on_device = torch.zeros(1, device="cpu"), torch.zeros(1, device=device)
    if torch._has_compatible_shallow_copy_type(on_host, on_device):  # noqa: SLF001
        return
    # A lazy device keeps its values in the tensor object, which a shallow copy would lose.
    has_storage = type(on_device) is Tensor and torch._C._has_storage(on_device)  # noqa: SLF001
    is_added = device.type == torch._C._get_privateuse1_backend_name()  # noqa: SLF001
    if is_added and has_storage and on_device.data_ptr():
        _allow_shallow_copies(device.type)
        return
    # torch's own switch for swapping parameters would drop their hooks and attributes.
    plain_to = nn.Module.to

    @functools.wraps(plain_to)
    def to(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:  # Any: they are passed on.
        with _same_parameters(model):
            return plain_to(model, *args, **kwargs)

    cleanups.callback(setattr, nn.Module, "to", plain_to)
    nn.Module.to = to  # type: ignore[method-assign, assignment]  # the frameworks offer no hook


def move_keeping_parameters(model: nn.Module, device: torch.device) -> None:
    """As ``model.to``, and an optimizer that was built earlier still trains the model."""
    with _same_parameters(model):
        model.to(device)


@contextlib.contextmanager
def _same_parameters(model: nn.Module) -> Iterator[None]:
    slots = list(tensor_slots(model))
    with keeping_parameters(model):
        yield
    swapped: set[int] = set()
    for module, name, old in slots:
        if isinstance(old, nn.Parameter) and (new := getattr(module, name)) is not old:
            if id(old) not in swapped:
                _swap_in(old, new, f"{type(module).__name__}.{name}")
                swapped.add(id(old))
            setattr(module, name, old)


def _swap_in(old: Tensor, new: Tensor, path: str) -> None:
    # torch swaps nothing that has a weak reference, as `new` has from a recurrent layer.
    successors.pop(old, None)
    twin = nn.Parameter(new.detach(), new.requires_grad)
    twin.grad = new.grad
    try:
        torch.utils.swap_tensors(old, twin)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise MisconfigurationException(
            f"{path} cannot be moved to {new.device} in place, because a view or an autograd graph "
            "still refers to it. Drop those, or move the model before you compute with it."
        ) from error
    dress(old, own_attributes(new), new)


@functools.cache  # The registration lasts only as long as the library does.
def _allow_shallow_copies(kind: str) -> torch.library.Library:
    def is_compatible(tensor: Tensor, other: Tensor) -> bool:
        return all(
            each.layout is torch.strided and each.device.type in ("cpu", kind)
            for each in (tensor, other)
        )

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("_has_compatible_shallow_copy_type", is_compatible, "PrivateUse1")  # type: ignore[no-untyped-call]
    return library
