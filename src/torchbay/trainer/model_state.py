"""What training did to a worker's copy of a model, and doing the same to the caller's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from torchbay.checkpoint.states import on_host
from torchbay.core.messages import first_names, warn
from torchbay.engine.models import successors, tensor_slots
from torchbay.trainer.modes import keeping_modes

_PLAIN = (bool, int, float, str, type(None))


@attrs.frozen
class ModelState:
    #: Any: a state holds whatever its owner put there.
    state: dict[str, Any]
    #: All of them: a state leaves some out, and loading one resizes none.
    buffers: dict[str, Tensor]
    #: The layers' plain attributes that changed, such as a count of steps or a dropout rate.
    attributes: dict[str, object]

    @classmethod
    def of(cls, model: nn.Module, before: dict[str, object], *, keep: bool) -> ModelState:
        """Every rank must call this. `before` is what `plain_attributes` gave at the start."""
        buffers = dict(model.named_buffers(remove_duplicate=False))
        now = plain_attributes(model)
        changed = {name: now[name] for name in before if name in now and now[name] != before[name]}
        return cls(on_host(model.state_dict(), keep=keep), on_host(buffers, keep=keep), changed)

    def load_into(self, model: nn.Module) -> None:
        own = dict(model.named_buffers(remove_duplicate=False))
        home = next((each.device for each in (*model.parameters(), *own.values())), "cpu")
        for name, buffer in self.buffers.items():
            old = own.get(name)
            if old is not None and _can_take(old, buffer):
                old.detach().copy_(buffer)
                continue
            for layer, last in _holder(model, name):
                moved = buffer.to(home if old is None else old.device)
                layer.register_buffer(last, moved, persistent=name in self.state)
        for name, value in (
            dict.fromkeys(own.keys() - self.buffers.keys()) | self.attributes
        ).items():
            for layer, last in _holder(model, name):
                setattr(layer, last, value)
        for name, parameter in model.named_parameters():
            new, is_lazy = self.state.get(name), isinstance(parameter, nn.UninitializedParameter)
            if new is not None and not is_lazy and new.shape != parameter.shape:
                parameter.data = new.to(parameter.device)
        found = model.load_state_dict(self.state, strict=False)
        if strange := [*found.unexpected_keys, *found.missing_keys]:
            warn(
                f"The workers added or removed {first_names(strange)}, and that change is not "
                "copied back to your model. Change the model before the run, or start the script "
                "with torchrun."
            )


def plain_attributes(model: nn.Module) -> dict[str, object]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if type(value) in _PLAIN and name != "training"
    }


def _can_take(old: Tensor, new: Tensor) -> bool:
    if nn.parameter.is_lazy(old) or not old.layout == new.layout == torch.strided:
        return False
    is_expanded = any(
        size > 1 and not step for size, step in zip(old.shape, old.stride(), strict=True)
    )
    return (old.shape, old.dtype) == (new.shape, new.dtype) and not is_expanded


def _holder(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """The layer that has that member, if the model has the layer."""
    path, _, last = name.rpartition(".")
    try:
        yield model.get_submodule(path), last
    except AttributeError:
        return


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """On exit the model keeps its new values, in its old parameters, devices and modes."""
    homes = [(module, name, tensor, tensor.device) for module, name, tensor in tensor_slots(model)]
    unmoved = [tensor for _, _, tensor, _ in homes if tensor not in successors]
    try:
        with keeping_modes(model.modules()):
            yield
    finally:
        for tensor in unmoved:  # Its copy on the device would go stale.
            successors.pop(tensor, None)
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
        for module, name, tensor in list(tensor_slots(model)) if homes else ():
            if (id(module), name) not in known and not isinstance(tensor, nn.Parameter):
                setattr(module, name, tensor.to(homes[0][3]))  # A buffer that was added.


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout
