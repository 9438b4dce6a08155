"""State dicts under ZeRO that are those of plain torch, so that a checkpoint opens anywhere."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.distributed.dtensors import full_tensor
from torchbay.errors import CheckpointError, MisconfigurationException
from torchbay.integrations.deepspeed.zero.partitions import (
    Assembler,
    MasterPartition,
    stage_3_partition,
)


# Any, throughout: DeepSpeed has no types, and a state holds whatever its owner put there.
class OptimizerState:
    """Between the program's optimizer and the one over flat tensors that ZeRO steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        zero: Any,
        masters: Mapping[Tensor, MasterPartition],
        assemble: Assembler,
    ) -> None:
        self._optimizer, self._zero = optimizer, zero
        self._masters, self._assemble = masters, assemble
        self._mark()

    def follow_reset(self) -> None:
        """Do to ZeRO's state what ``optimizer.state.clear()`` has done to our marks."""
        is_kept = [bool(self._optimizer.state.get(each)) for each in self._masters]
        if any(is_kept) and not all(is_kept):
            raise MisconfigurationException(
                "Under strategy='deepspeed', the optimizer's state cannot be reset for only some "
                "parameters. Clear all of it, or use strategy='fsdp'."
            )
        if not any(is_kept):
            self._zero.optimizer.state.clear()
            self._mark()

    def _mark(self) -> None:
        self._optimizer.state.update({each: {"held_by": "deepspeed"} for each in self._masters})

    def get(self) -> dict[str, Any]:
        states = {}
        for number, parameter in enumerate(self._parameters()):
            place = self._masters.get(parameter)
            if place and (flat := self._zero.optimizer.state.get(place.master)):
                states[number] = {
                    name: self._assemble(place.partition, place.within(each))
                    if _is_elementwise(each, place.master)
                    else _copied(each)
                    for name, each in flat.items()
                }
        return {**type(self._optimizer).state_dict(self._optimizer), "state": states}

    def set(self, saved: Mapping[str, Any]) -> None:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        flats: dict[Tensor, dict[str, Any]] = {}
        summaries: dict[Tensor, object] = {}
        for parameter, number in zip(self._parameters(), numbers, strict=True):
            if (place := self._masters.get(parameter)) is None:
                continue
            state, flat = saved["state"].get(number, {}), flats.setdefault(place.master, {})
            summary = sorted(state), float(state.get("step", 0))
            if summaries.setdefault(place.master, summary) != summary:
                raise CheckpointError(
                    "In this optimizer state, the parameters of one group have had different "
                    "numbers of steps, but DeepSpeed keeps one count for all of them. Use "
                    "strategy='fsdp'."
                )
            for name, value in state.items():
                is_shaped = isinstance(value, Tensor) and value.shape == place.partition.shape
                if is_shaped and name not in _COUNTERS:
                    if name not in flat:
                        flat[name] = torch.zeros_like(place.master, requires_grad=False)
                    place.within(flat[name]).copy_(place.partition.cut(full_tensor(value)))
                else:
                    flat[name] = _copied(value)
        type(self._optimizer).load_state_dict(self._optimizer, {**saved, "state": {}})
        self._mark()
        is_fused = any(g.get("fused") or g.get("capturable") for g in saved["param_groups"])
        for master, flat in flats.items():
            if is_fused and "step" in flat:  # Only these count their steps on the device.
                flat["step"] = flat["step"].to(master.device)
            self._zero.optimizer.state[master] = flat

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]


# The states of torch's optimizers that are one number, also for a parameter that is one number.
_COUNTERS = ("step", "eta", "mu", "mu_product")


def _is_elementwise(value: object, master: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == master.shape


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value


def add_state_dict_hooks(model: nn.Module, zero: Any, rank: int, assemble: Assembler) -> None:
    """At stage 3, make ``state_dict`` and ``load_state_dict`` work on the partitions."""

    def on_get(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for name, parameter in _own_parameters(module):
            partition = stage_3_partition(parameter, rank)
            state[prefix + name] = assemble(partition, parameter.ds_tensor)

    def on_load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if module is model:
            zero.empty_partition_cache()  # A gathered copy would hide what is loaded.
        for name, parameter in _own_parameters(module):
            if (key := prefix + name) not in state:
                continue
            partition, whole = stage_3_partition(parameter, rank), full_tensor(state[key])
            if whole.shape != partition.shape:
                raise CheckpointError(
                    f"{key} has the shape {tuple(partition.shape)} in the model, but "
                    f"{tuple(whole.shape)} in the state dict. Build the model as it was saved."
                )
            parameter.ds_tensor.detach()[: partition.length].copy_(partition.cut(whole))
            state[key] = parameter.detach()

    for module in model.modules():
        module.register_state_dict_post_hook(on_get)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(on_load)  # type: ignore[no-untyped-call]


def _own_parameters(module: nn.Module) -> list[tuple[str, Any]]:
    return list(module.named_parameters(recurse=False, remove_duplicate=False))
