"""What a dispatch mode needs to know about an operator and its arguments."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload

# Any: each operator has types of its own.
Operator: TypeAlias = "OpOverload[..., Any]"

#: Their results are not values, or depend on the storage around the input.
_WITHOUT_VALUES = (
    *("as_strided", "_reshape_alias", "detach", "alias", "lift_fresh", "resize", "set_"),
    *("empty", "new_empty", "is_", "_has_", "record_stream", "_pin_memory", "_propagate"),
)
#: They take what the device's forward kernel saved, which the CPU cannot read.
_PRIVATE_INPUTS = ("_embedding_bag_backward", "_embedding_bag_dense_backward", "_ctc_loss_backward")

#: Only another way to write other operators, as ``softmax`` is. Autograd takes these apart.
IMPLICIT = torch.DispatchKey.CompositeImplicitAutograd
#: Built from other operators below autograd, so a dispatch mode does not see the parts.
EXPLICIT = torch.DispatchKey.CompositeExplicitAutograd


@functools.cache
def has_values(operator: Operator) -> bool:
    return not operator.__name__.startswith(_WITHOUT_VALUES)


@functools.cache
def is_repeatable(operator: Operator) -> bool:
    if operator.namespace != "aten":
        is_collective = "c10d" in operator.namespace
        return not is_collective and operator.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return not is_random and operator.overloadpacket.__name__ not in _PRIVATE_INPUTS


def is_composite(kind: torch.DispatchKey, operator: Operator, device: torch.device) -> bool:
    """Whether the device has no kernel of its own, so that torch's composite of that kind runs."""
    # Not the operator's own method, which also counts decompositions that only the compiler uses.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key  # noqa: SLF001 - no public way
    own = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))  # noqa: SLF001
    name = operator.name()  # type: ignore[no-untyped-call]  # torch has not annotated it.
    return has_kernel(name, kind) and not has_kernel(name, own)


def run_composite(
    kind: torch.DispatchKey,
    operator: Operator,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    return operator._op_dk(kind, *args, **kwargs)  # noqa: SLF001 - no public way


def has_subclass(types: Iterable[type[Tensor]]) -> bool:
    """Whether one has a dispatch of its own, as DTensor does. A Parameter has none."""
    return any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types)


def tensors_by_path(args: Sequence[object], kwargs: Mapping[str, object]) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor):
                yield item


def device_of(args: Sequence[object], kwargs: Mapping[str, object]) -> torch.device | None:
    """The device that a call uses, or ``None`` if it stays on the host."""
    places = [kwargs.get("device"), *(each.device for each in tensors_by_path(args, kwargs))]
    devices = (each for each in places if isinstance(each, torch.device))
    return next((each for each in devices if each.type not in ("cpu", "meta")), None)
