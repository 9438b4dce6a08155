"""Matching a saved optimizer state with an optimizer, by the names of their parameters.

torch matches by position alone, so it would give one layer the moments of another.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.checkpoint.models import ModelLoad, plain_name
from torchbay.checkpoint.states import Source, read_like, read_whole, tensor_mismatches
from torchbay.distributed.trees import KeyPath, map_tensors, tensors_by_path

#: What torch's optimizers keep for each element of a parameter.
_ELEMENTWISE = (
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "square_avg", "step_size", "sum"),
)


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


def _by_name(objects: Mapping[str, object]) -> dict[tuple[str, str], Tensor]:
    """The parameters of a checkpoint's models, by the model's key and their own name."""
    return {
        (key, plain_name(name)): parameter
        for key, model in objects.items()
        if isinstance(model, nn.Module)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }


# Any, throughout: a state holds whatever its owner put there.
def describe(optimizer: Optimizer, objects: Mapping[str, object], origin: Origin | None) -> Any:
    """What a checkpoint records of an optimizer beside its state."""
    origin = origin or Origin.of(optimizer)
    names = {parameter: name for name, parameter in reversed(_by_name(objects).items())}

    def entry(parameter: Tensor) -> object:
        name, now = names.get(parameter), parameter.requires_grad
        return name and [*name, now, origin.requires_grad.get(parameter, now)]

    groups = [[entry(each) for each in group["params"]] for group in optimizer.param_groups]
    return {"groups": groups, "first_groups": origin.groups}


class OptimizerLoad:
    """Checks a saved state against an optimizer, and loads it. `description` may be absent."""

    def __init__(
        self,
        optimizer: Optimizer,
        saved: Any,
        description: Any,
        models: Mapping[str, ModelLoad],
        origins: MutableMapping[Optimizer, Origin],
    ) -> None:
        self._optimizer, self._saved = optimizer, saved
        self._models, self._origins = models, origins
        self._saved_groups = groups = saved.get("param_groups", [])
        unnamed = [[None] * len(each["params"]) for each in groups]
        self._entries: list[list[Any]] = description["groups"] if description else unnamed
        self._first_groups = description["first_groups"] if description else len(groups)
        by_name = _by_name({key: each.model for key, each in models.items()})
        #: The parameters that each saved group names, where those can be found.
        self._named = [[e and by_name.get((e[0], e[1])) for e in each] for each in self._entries]
        self._templates = {p: t for each in models.values() for p, t in each.templates()}
        self._groups: list[list[Tensor]] = [each["params"] for each in optimizer.param_groups]
        self._own_groups = len(self._groups)
        if self._own_groups >= self._first_groups:
            self._groups += self._added_groups()

    def mismatches(self) -> Iterator[str]:
        sizes = [len(group) for group in self._groups]
        saved_sizes = [len(group["params"]) for group in self._saved_groups]
        if sizes != saved_sizes:
            yield f"its groups have {sizes} parameters, but the checkpoint's have {saved_sizes}"
            return
        for at, group in enumerate(self._groups):
            held = set(group)
            missing = [
                f"the checkpoint's parameter group {at} trains {entry[1]} of {entry[0]!r}, "
                "but this optimizer's does not"
                for entry, parameter in zip(self._entries[at], self._named[at], strict=True)
                if entry and entry[0] in self._models and parameter not in held
            ]
            yield from missing or self._shape_mismatches(at)

    def fill(self, source: Source) -> None:
        self._restore_freezing()
        optimizer, groups = self._optimizer, read_whole(source, self._saved_groups)
        for at in range(self._own_groups, len(groups)):
            names, added = groups[at].get("param_names"), self._groups[at]
            options = {key: each for key, each in groups[at].items() if key != "param_names"}
            held = list(zip(names, added, strict=True)) if names else list(added)
            optimizer.add_param_group(options | {"params": held})
        current, left = optimizer.state_dict(), dict(self._saved["state"])
        state, numbers = {}, {}
        for at, group in enumerate(groups):
            order, own_numbers = self._order(at), current["param_groups"][at]["params"]
            for parameter, place, own in zip(self._groups[at], order, own_numbers, strict=True):
                if (saved := left.pop(group["params"][place], None)) is not None:
                    state[own] = self._read(source, saved, current["state"].pop(own, {}), parameter)
                    numbers[parameter] = own
            group["params"] = list(own_numbers)
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in order]
        # An optimizer may also keep state that belongs to no parameter.
        rest = read_whole(source, {**self._saved, "state": left, "param_groups": None})
        optimizer.load_state_dict(rest | {"state": rest["state"] | state, "param_groups": groups})
        retyped = {parameter for each in self._models.values() for parameter in each.retyped()}
        for parameter in numbers.keys() - retyped:
            self._restore_types(parameter, tensors_by_path(state[numbers[parameter]]))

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
        built = self._origins.get(self._optimizer) or Origin.of(self._optimizer)
        self._origins[self._optimizer] = attrs.evolve(built, groups=self._first_groups)
        for at, entries in enumerate(self._entries):
            is_added = at >= self._own_groups
            for entry, parameter in zip(entries, self._named[at], strict=True):
                if parameter is not None and (is_added or entry[3] == parameter.requires_grad):
                    parameter.requires_grad_(entry[2])

    def _read(self, source: Source, saved: Any, live: Any, parameter: Tensor) -> Any:
        live_tensors, template = tensors_by_path(live), self._templates.get(parameter, parameter)
        if self._optimizer.state.get(parameter) is live:  # The memory is needed for the new state.
            del self._optimizer.state[parameter]

        def read(tensor: Tensor, at: KeyPath) -> Tensor:
            if not tensor.ndim:  # Such as the count of steps, which stays on the host.
                return source.read(tensor)
            own = live_tensors.get(at, template)
            like = own if own.shape == tensor.shape else template
            return read_like(source, tensor, like, in_place=False)

        return map_tensors(saved, read)

    def _added_groups(self) -> list[list[Tensor]]:
        """The groups that the saved run added as it went, if all their parameters are here."""
        seen, named = {p for group in self._groups for p in group}, self._named[self._own_groups :]
        added = [[p for p in group if p is not None and p not in seen] for group in named]
        return added if list(map(len, added)) == list(map(len, named)) else []

    def _order(self, at: int) -> list[int]:
        """Each parameter's place in the saved group: by name, or else in the order given."""
        places = {each: place for place, each in enumerate(self._named[at]) if each is not None}
        group = self._groups[at]
        if len(set(group)) < len(group):  # torch lets a group hold a parameter twice.
            return list(range(len(group)))
        unnamed = iter(sorted(set(range(len(group))) - set(places.values())))
        return [places[each] if each in places else next(unnamed) for each in group]

    def _shape_mismatches(self, at: int) -> Iterator[str]:
        # Other optimizers use the same keys for moments of other shapes, such as quantized ones.
        if not type(self._optimizer).__module__.startswith("torch.optim"):
            return
        for parameter, place in zip(self._groups[at], self._order(at), strict=True):
            template = self._templates.get(parameter, parameter)
            if nn.parameter.is_lazy(template) or not template.numel():
                continue
            state = self._saved["state"].get(self._saved_groups[at]["params"][place], {})
            for key, moment in state.items():
                if key in _ELEMENTWISE and moment is not None:
                    yield from tensor_mismatches(f"a parameter's {key}", template, moment)
