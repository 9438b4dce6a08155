"""Giving memory to a model that was built on the meta device, and noticing what stays unset."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import is_sharded
from torchbay.engine.models import keeping_parameters, named_tensors
from torchbay.errors import ContractError, MisconfigurationException

# What an unset tensor holds in each byte, where its type has no NaN.
_UNSET_BYTE = 0xA5


def meta_names(model: nn.Module) -> list[str]:
    return [name for name, each in named_tensors(model).items() if each.is_meta]


def require_use(initialize: object, model: nn.Module, on_meta: list[str]) -> None:
    if not callable(initialize):
        raise ContractError(
            f"initialize is a {type(initialize).__name__}, but it must be a function of the model."
        )
    if not on_meta:
        raise MisconfigurationException(
            f"`initialize` is for a model on the meta device, but the {type(model).__name__} "
            "already has its weights. Build it inside `with torch.device('meta'):`, or leave it "
            "out."
        )


@torch.no_grad()
def materialize(model: nn.Module, device: torch.device) -> None:
    """As ``to_empty``, but ties, hooks, attributes and the tensors that have values survive."""

    def allocate(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor.to(device)
        empty = torch.empty_like(tensor, device=device)
        own = _local(empty)
        own.fill_(torch.nan) if own.is_floating_point() else _bytes(own).fill_(_UNSET_BYTE)
        return empty

    with keeping_parameters(model):
        model._apply(allocate)  # type: ignore[no-untyped-call]  # noqa: SLF001


class UnsetTensors:
    """Refuses the first use of a model in which a tensor has no values yet."""

    def __init__(self, model: nn.Module, names: list[str], cleanups: contextlib.ExitStack) -> None:
        self._model, self._names = model, _still_unset(model, names)
        # Nothing could fill these later, so there is no reason to wait.
        if orphans := sorted(_non_persistent(model).intersection(self._names)):
            raise MisconfigurationException(
                f"The buffers {orphans[:5]} of the {type(model).__name__} were built on the meta "
                "device, and are not persistent, so a checkpoint cannot fill them. Set them in "
                "`initialize`, or build them on the CPU."
            )
        if strays := list(_meta_attributes(model)):
            raise MisconfigurationException(
                f"The attributes {strays[:5]} of the {type(model).__name__} are still on the meta "
                "device, where they have no values, and some operators skip such a tensor "
                "silently. Set them in `initialize`."
            )
        self._hooks = cleanups.enter_context(contextlib.ExitStack())
        if self._names:
            before_forward = model.register_forward_pre_hook(lambda *_: self.check(), prepend=True)
            self._hooks.enter_context(before_forward)

    def check(self) -> None:
        if not self._names:
            return
        if names := _still_unset(self._model, self._names):
            raise MisconfigurationException(
                f"{len(names)} tensor(s) of the {type(self._model).__name__}, such as "
                f"{names[:3]}, were built on the meta device and have no values. Set them in "
                "`initialize`, or load a checkpoint before the model is used."
            )
        self._names = []
        self._hooks.close()


def _still_unset(model: nn.Module, names: list[str]) -> list[str]:
    tensors = named_tensors(model)
    return [name for name in names if name in tensors and _is_unset(_local(tensors[name]))]


def _meta_attributes(model: nn.Module) -> Iterator[str]:
    """The names of meta tensors that are neither parameters nor buffers."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if not (isinstance(value, Tensor) and value.is_meta):
                continue
            # Pruning, spectral_norm and weight_norm compute theirs before each forward pass.
            if not (hasattr(module, f"{name}_orig") or hasattr(module, f"{name}_g")):
                yield f"{path}.{name}".lstrip(".")


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((_bytes(tensor) == _UNSET_BYTE).all())


def _local(tensor: Tensor) -> Tensor:
    """This rank's part. A strategy that keeps it elsewhere leaves an empty tensor here."""
    with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
        return tensor.to_local() if is_sharded(tensor) else tensor.detach()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _non_persistent(model: nn.Module) -> set[str]:
    """Not from ``state_dict``, which may make collectives or rename its keys."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set  # noqa: SLF001
    }
