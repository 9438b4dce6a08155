"""The base of the dispatch modes, and what they need to know about a call."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from torchbay.core.messages import package_of

# Any: each operator has types of its own.
Operator: TypeAlias = "OpOverload[..., Any]"

#: Their results are not values, or depend on the storage around the input.
_WITHOUT_VALUES = (
    *("as_strided", "_reshape_alias", "detach", "alias", "lift_fresh", "resize", "set_"),
    *("empty", "new_empty", "is_", "_has_", "record_stream", "_pin_memory", "_propagate"),
)
#: They take what the device's forward kernel saved, which the CPU cannot read.
_PRIVATE_INPUTS = (
    *("_embedding_bag_backward", "_embedding_bag_dense_backward", "_ctc_loss_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu_backward", "_weight_norm_interface_backward"),
)

#: Only another way to write other operators, as ``softmax`` is. Autograd takes these apart.
IMPLICIT = torch.DispatchKey.CompositeImplicitAutograd
#: Built from other operators below autograd, so a dispatch mode does not see the parts.
EXPLICIT = torch.DispatchKey.CompositeExplicitAutograd
#: Allocates the result, and calls the operator's ``out=`` form.
STRUCTURED = torch.DispatchKey.CompositeExplicitAutogradNonFunctional


# torch's dispatch modes have no annotations, hence the ignores.
class DeviceMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode that tells the calls which use a device from those that stay on the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        device = _device_of(args, kwargs)
        if _has_wrapper(types, device):
            return NotImplemented  # A wrapper goes first, and its parts then come here.
        if device is None:
            return self.on_host(operator, args, kwargs)
        return self.on_device(operator, device, args, kwargs)

    @abstractmethod
    def on_device(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Run the call, and give its result."""

    def on_host(
        self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return operator(*args, **kwargs)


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


@functools.cache
def dispatch_key(device_type: str) -> torch.DispatchKey:
    name = torch._C._dispatch_key_for_device(device_type)  # noqa: SLF001 - no public way
    key: torch.DispatchKey = getattr(torch.DispatchKey, name)
    return key


def has_fallback(device: torch.device) -> bool:
    return torch._C._dispatch_has_backend_fallback(dispatch_key(device.type))  # noqa: SLF001


def has_own_kernel(operator: Operator, device: torch.device) -> bool:
    return _has_kernel(operator, dispatch_key(device.type))


def is_composite(kind: torch.DispatchKey, operator: Operator, device: torch.device) -> bool:
    """Whether the device has no kernel of its own, so that torch's composite of that kind runs."""
    return _has_kernel(operator, kind) and not has_own_kernel(operator, device)


def _has_kernel(operator: Operator, key: torch.DispatchKey) -> bool:
    # Not the operator's own method, which also counts decompositions that only the compiler uses.
    name = operator.name()  # type: ignore[no-untyped-call]  # torch has not annotated it.
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)  # noqa: SLF001 - no public way


def run_composite(
    kind: torch.DispatchKey,
    operator: Operator,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    return operator._op_dk(kind, *args, **kwargs)  # noqa: SLF001 - no public way


@functools.cache
def tensor_class(device: torch.device) -> type[Tensor]:
    """The class of the device's ordinary tensors."""
    return type(torch.empty(1, device=device))


def _has_wrapper(types: Iterable[type[Tensor]], device: torch.device | None) -> bool:
    """Whether one has a dispatch of its own, as DTensor does, and is not the device's own class."""
    return any(
        each.__torch_dispatch__ is not Tensor.__torch_dispatch__
        and (device is None or not _is_native(each, device))
        for each in types
    )


def _is_native(subclass: type[Tensor], device: torch.device) -> bool:
    own = tensor_class(device)
    is_related = issubclass(subclass, own) or package_of(subclass) == package_of(own)
    return own is not Tensor and is_related


def written(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Tensor]:
    """The tensors that a call writes to."""
    values = [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(operator._schema.arguments)  # noqa: SLF001 - no public way
        if each.is_write
    ]
    return list(tensors_in(values, {}))


def map_argument(function: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, list | tuple):
        return type(value)(map_argument(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def map_arguments(
    function: Callable[[Tensor], Tensor], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    named = {name: map_argument(function, each) for name, each in kwargs.items()}
    return [map_argument(function, each) for each in args], named


def tensors_in(args: Sequence[object], kwargs: Mapping[str, object]) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor):
                yield item


def _device_of(args: Sequence[object], kwargs: Mapping[str, object]) -> torch.device | None:
    """The device that a call uses, or ``None`` if it stays on the host."""
    places = [kwargs.get("device"), *(each.device for each in tensors_in(args, kwargs))]
    devices = (each for each in places if isinstance(each, torch.device))
    return next((each for each in devices if each.type not in ("cpu", "meta")), None)


def is_on(tensor: Tensor, device: torch.device) -> bool:
    """A device without an index stands for any of its kind."""
    own = torch.device(tensor.device)  # Some subclasses give a string.
    return own.type == device.type and (None in (own.index, device.index) or own == device)
