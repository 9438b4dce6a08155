"""Matching a saved optimizer state with an optimizer, by the names of their parameters.

torch matches by position alone, so it would give one layer the moments of another.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.checkpoint.models import plain_name
from torchbay.checkpoint.states import Source, read_like, read_whole
from torchbay.distributed.dtensors import is_in_blocks, is_sharded, local_block
from torchbay.distributed.trees import KeyPath, map_tensors, tensors_by_path

#: What torch's optimizers keep for each element of a parameter.
_ELEMENTWISE = frozenset(
    {
        *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
        *("momentum_buffer", "prev", "square_avg", "step_size", "sum"),
    }
)


@attrs.frozen
class _Name:
    #: The model's key in the checkpoint.
    model: str
    parameter: str


@attrs.frozen
class Origin:
    """An optimizer as the script built it."""

    groups: int
    #: For each parameter of those groups.
    requires_grad: dict[Tensor, bool]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Origin":
        groups = optimizer.param_groups
        return cls(len(groups), {p: p.requires_grad for each in groups for p in each["params"]})


# Any, throughout: a state holds whatever its owner put there.
class Parameters:
    """The parameters of the models in a checkpoint, given those models' present states."""

    def __init__(self, objects: Mapping[str, object], states: Mapping[str, Any]) -> None:
        self.models = {key for key in states if isinstance(objects[key], nn.Module)}
        self.by_name: dict[_Name, Tensor] = {}
        self.names: dict[Tensor, _Name] = {}
        self._templates: dict[Tensor, Tensor] = {}
        #: Those that had another dtype in the saved run.
        self.retyped: set[Tensor] = set()
        for key, model in objects.items():
            if key not in self.models or not isinstance(model, nn.Module):
                continue
            for name, parameter in model.named_parameters(remove_duplicate=False):
                full_name = _Name(key, plain_name(name))
                self.by_name[full_name] = parameter
                self.names.setdefault(parameter, full_name)
                if isinstance(template := states[key].get(name), Tensor):
                    self._templates[parameter] = template

    def template(self, parameter: Tensor) -> Tensor:
        """A tensor of the parameter's true shape and sharding, which ZeRO's parameters lack."""
        return self._templates.get(parameter, parameter)


def describe(optimizer: Optimizer, parameters: Parameters, origin: Origin | None) -> Any:
    """What a checkpoint records of an optimizer beside its state."""
    origin = origin or Origin.of(optimizer)

    def entry(parameter: Tensor) -> object:
        name = parameters.names.get(parameter)
        now = parameter.requires_grad
        return name and [name.model, name.parameter, now, origin.requires_grad.get(parameter, now)]

    groups = [[entry(each) for each in group["params"]] for group in optimizer.param_groups]
    return {"groups": groups, "first_groups": origin.groups}


class OptimizerLoad:
    """Checks a saved state against an optimizer, and loads it. `description` may be absent."""

    def __init__(
        self,
        optimizer: Optimizer,
        saved: Any,
        description: Any,
        parameters: Parameters,
        origins: MutableMapping[Optimizer, Origin],
    ) -> None:
        self._description, self._origins = description, origins
        self._optimizer, self._saved, self._parameters = optimizer, saved, parameters
        self._saved_groups = saved.get("param_groups", [])
        self._entries: list[list[Any]] = description["groups"] if description else []
        self._groups: list[list[Tensor]] = [each["params"] for each in optimizer.param_groups]
        if description and len(self._groups) >= description["first_groups"]:
            self._groups += self._added_groups()

    def mismatches(self) -> Iterator[str]:
        sizes = [len(group) for group in self._groups]
        saved_sizes = [len(group["params"]) for group in self._saved_groups]
        if sizes != saved_sizes:
            yield f"its groups have {sizes} parameters, but the checkpoint's have {saved_sizes}"
            return
        for at, group in enumerate(self._groups):
            if missing := list(self._missing_parameters(at)):
                yield from missing
                continue
            for parameter, place in zip(group, self._order(at), strict=True):
                state = self._saved["state"].get(self._saved_groups[at]["params"][place], {})
                yield from self._shape_mismatches(parameter, state)

    def fill(self, source: Source) -> None:
        optimizer = self._optimizer
        for at in range(len(optimizer.param_groups), len(self._groups)):
            self._add_group(at, source)
        current = optimizer.state_dict()
        reusable = _unshared([*tensors_by_path(current["state"]).values()], self._groups)
        groups, state = read_whole(source, self._saved_groups), {}
        numbers = {number for group in groups for number in group["params"]}
        for at, group in enumerate(groups):
            order, own_numbers = self._order(at), current["param_groups"][at]["params"]
            for parameter, place, own in zip(self._groups[at], order, own_numbers, strict=True):
                if (saved := self._saved["state"].get(group["params"][place])) is not None:
                    live = current["state"].get(own, {})
                    state[own] = self._read(source, saved, live, parameter, reusable)
            group["params"] = list(own_numbers)
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in order]
        # An optimizer may also keep state that belongs to no parameter.
        others = {key: each for key, each in self._saved["state"].items() if key not in numbers}
        rest = {**self._saved, "state": others, "param_groups": None}
        rest = read_whole(source, rest)
        optimizer.load_state_dict(rest | {"state": rest["state"] | state, "param_groups": groups})
        numbered = (each for group in groups for each in group["params"])
        for parameter, number in zip(itertools.chain(*self._groups), numbered, strict=True):
            if number in state and parameter not in self._parameters.retyped:
                self._restore_types(parameter, tensors_by_path(state[number]))
        self._restore_freezing()

    def _restore_types(self, parameter: Tensor, saved: Mapping[KeyPath, Tensor]) -> None:
        """torch casts a state to its parameter's dtype, which would round master weights."""

        def as_saved(loaded: Tensor, at: KeyPath) -> Tensor:
            original = saved.get(at, loaded)
            is_cast = original.dtype != loaded.dtype and original.shape == loaded.shape
            return original.to(loaded.device) if is_cast else loaded

        if state := self._optimizer.state.get(parameter):
            state.update(map_tensors(state, as_saved))

    def _restore_freezing(self) -> None:
        """Freeze or thaw as the saved run did as it went, unless the script has changed."""
        if not self._description:
            return
        built = self._origins.get(self._optimizer) or Origin.of(self._optimizer)
        for at, entries in enumerate(self._entries):
            for entry, parameter in zip(entries, self._named(at), strict=True):
                if parameter is not None and entry[3] == parameter.requires_grad:
                    parameter.requires_grad_(entry[2])
        groups = self._description["first_groups"]
        self._origins[self._optimizer] = attrs.evolve(built, groups=groups)

    def _read(
        self, source: Source, saved: Any, live: Any, parameter: Tensor, reusable: set[Tensor]
    ) -> Any:
        live_tensors = tensors_by_path(live)

        def read(tensor: Tensor, at: KeyPath) -> Tensor:
            own = live_tensors.get(at)
            if not tensor.ndim:  # Such as the count of steps, which stays on the host.
                return source.read(tensor)
            if own is not None and own.shape == tensor.shape:
                in_place = own in reusable and own.dtype == tensor.dtype
                return read_like(source, tensor, own, in_place=in_place)
            return read_like(source, tensor, self._parameters.template(parameter), in_place=False)

        return map_tensors(saved, read)

    def _named(self, at: int) -> list[Tensor | None]:
        """The parameters that a saved group names, where those can be found."""
        entries = self._entries[at] if self._entries else []
        return [each and self._parameters.by_name.get(_Name(*each[:2])) for each in entries]

    def _added_groups(self) -> list[list[Tensor]]:
        """The groups that the saved run added as it went, if all their parameters are here."""
        added = []
        seen = {each for group in self._groups for each in group}
        for at in range(len(self._groups), len(self._entries)):
            group = [each for each in self._named(at) if each is not None and each not in seen]
            if len(group) != len(self._entries[at]):
                return []
            added.append(group)
        return added

    def _add_group(self, at: int, source: Source) -> None:
        saved = read_whole(source, self._saved_groups[at])
        names, parameters = saved.pop("param_names", None), self._groups[at]
        for parameter, (_, _, requires_grad, _) in zip(parameters, self._entries[at], strict=True):
            parameter.requires_grad_(requires_grad)
        held = list(zip(names, parameters, strict=True)) if names else list(parameters)
        self._optimizer.add_param_group(saved | {"params": held})

    def _missing_parameters(self, at: int) -> Iterator[str]:
        held = set(self._groups[at])
        for entry, parameter in zip(
            self._entries[at] if self._entries else [], self._named(at), strict=True
        ):
            if entry and entry[0] in self._parameters.models and parameter not in held:
                yield (
                    f"the checkpoint's parameter group {at} trains {entry[1]} of {entry[0]!r}, "
                    "but this optimizer's does not"
                )

    def _order(self, at: int) -> list[int]:
        """Each parameter's place in the saved group: by name, or else in the order given."""
        places = {each: place for place, each in enumerate(self._named(at)) if each is not None}
        group = self._groups[at]
        if len(set(group)) < len(group):  # torch lets a group hold a parameter twice.
            return list(range(len(group)))
        unnamed = iter(sorted(set(range(len(group))) - set(places.values())))
        return [places[each] if each in places else next(unnamed) for each in group]

    def _shape_mismatches(self, parameter: Tensor, state: Any) -> Iterator[str]:
        template = self._parameters.template(parameter)
        # Other optimizers use the same keys for moments of other shapes, such as quantized ones.
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim")
        if not is_torchs or nn.parameter.is_lazy(template) or not template.numel():
            return
        name = self._parameters.names.get(parameter)
        for key, moment in state.items():
            if (
                key in _ELEMENTWISE
                and isinstance(moment, Tensor)
                and moment.shape != template.shape
            ):
                yield (
                    f"{name.parameter if name else 'a parameter'} has the shape "
                    f"{tuple(template.shape)}, but its {key} in the checkpoint has "
                    f"{tuple(moment.shape)}"
                )
                return


def _unshared(state: Sequence[Tensor], groups: Sequence[Sequence[Tensor]]) -> set[Tensor]:
    """The tensors of a state that can be overwritten without changing another or a parameter."""

    def address(tensor: Tensor) -> int:
        local = (
            local_block(tensor).tensor if is_sharded(tensor) and is_in_blocks(tensor) else tensor
        )
        is_plain = type(local) in (Tensor, nn.Parameter) and local.layout == torch.strided
        with contextlib.suppress(RuntimeError):  # The device's tensors have no storage.
            return local.data_ptr() if is_plain else 0
        return 0

    uses = collections.Counter(map(address, [*state, *(p for group in groups for p in group)]))
    return {each for each in state if address(each) and uses[address(each)] == 1}
