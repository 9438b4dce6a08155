"""Taking the state out of an object, checking that a saved one fits, and putting it back."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.distributed.dtensors import full_tensor, split_like


# Any, throughout: a state holds whatever its owner put there.
@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def on_host(value: Any, *, keep: bool = True) -> Any:
    """Plain data with whole tensors on the host. Ranks that will not `keep` it only help."""
    if isinstance(value, Tensor):
        tensor = full_tensor(value.detach())
        return tensor.cpu() if keep else None
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        twin = copy.copy(value)  # A model's state carries its layers' versions in an attribute.
        for key, part in value.items():
            twin[key] = on_host(part, keep=keep)
        return twin
    if type(value) in (list, tuple):
        return type(value)(on_host(part, keep=keep) for part in value)
    return value


def mismatches(target: object, saved: Any) -> Iterator[str]:
    """Why `saved` cannot go into `target`, as far as that shows without trying."""
    if isinstance(target, Tensor):
        yield from _tensor_mismatches("it", target, saved)
    elif isinstance(target, nn.Module | Optimizer) and not isinstance(saved, Mapping):
        yield f"the file has a {type(saved).__name__}, not a state dict"
    elif isinstance(target, nn.Module):
        current = target.state_dict()
        yield from (f"the file lacks {key}" for key in current if key not in saved)
        yield from (f"the model lacks {key}" for key in saved if key not in current)
        for key, tensor in current.items():
            if key in saved and isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                yield from _tensor_mismatches(key, tensor, saved[key])
    elif isinstance(target, Optimizer):
        sizes = [len(group["params"]) for group in target.param_groups]
        saved_sizes = [len(group["params"]) for group in saved.get("param_groups", [])]
        if sizes != saved_sizes:
            yield f"its groups have {sizes} parameters, and the file's have {saved_sizes}"


def fill(target: Stateful | Tensor, saved: Any) -> None:
    if isinstance(target, Tensor):
        with torch.no_grad():
            target.copy_(split_like(saved, target))
    elif isinstance(target, nn.Module):
        state = copy.copy(saved)
        for key, pattern in target.state_dict().items():
            state[key] = split_like(saved[key], pattern)
        target.load_state_dict(state)
    elif isinstance(target, Optimizer):
        target.load_state_dict({**saved, "state": dict(_split_like_parameters(target, saved))})
    else:
        target.load_state_dict(saved)


def _tensor_mismatches(name: str, tensor: Tensor, saved: object) -> Iterator[str]:
    if not isinstance(saved, Tensor):
        yield f"{name} is a tensor, but in the file a {type(saved).__name__}"
    elif saved.shape != tensor.shape:
        yield f"{name} has the shape {tuple(tensor.shape)}, but in the file {tuple(saved.shape)}"


def _split_like_parameters(optimizer: Optimizer, saved: Any) -> Iterator[tuple[int, object]]:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            if number in saved["state"]:
                yield (
                    number,
                    {
                        name: split_like(part, parameter) if isinstance(part, Tensor) else part
                        for name, part in saved["state"][number].items()
                    },
                )
