"""Whether torch offers the device, and which of its two is the current one."""

from functools import partial

import torch

from torchbay.accelerators.sim import DEVICE_COUNT, KIND
from torchbay.sim.libraries import ABOVE_AUTOGRAD, Operator, implement, withdraw

DeviceLike = torch.device | str | int | None

_MOVES = (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout)

is_on = True
current = 0


def index_of(device: DeviceLike) -> int:
    """The index that `device` names. Without one, it means the current device."""
    index = device
    if isinstance(index, str | torch.device):
        named = torch.device(index)
        if named.type != KIND:
            raise ValueError(f"Expected a {KIND} device, but got {named}")
        index = named.index
    if index is None:
        return current
    if not 0 <= index < DEVICE_COUNT:
        raise RuntimeError(f"Invalid device index {index}: {KIND} has {DEVICE_COUNT} devices")
    return index


def select(device: DeviceLike) -> int:
    """Make `device` the current one, and return the index of the one before."""
    global current
    previous, current = current, index_of(device)
    # `to` asks a guard for a missing index, and that of a Python backend always says 0. The
    # correction slows each `to` in the process, so it is there only while it matters.
    for op in _MOVES if current != previous else ():
        withdraw(op)
        if current:
            implement(op, partial(_move, op), "AutogradCPU", "CPU", *ABOVE_AUTOGRAD)
    return previous


def _move(op: Operator, /, *args: object, **kwargs: object) -> object:
    def with_index(value: object) -> object:
        is_bare = isinstance(value, torch.device) and value == torch.device(KIND)
        return torch.device(KIND, current) if is_bare else value

    named = {name: with_index(value) for name, value in kwargs.items()}
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *map(with_index, args), **named)
