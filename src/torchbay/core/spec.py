"""A factory and its arguments, frozen."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Generic, ParamSpec, TypeVar

import attrs

from torchbay.core.messages import listed, qualified_name, short_repr
from torchbay.core.signatures import REQUIRED, Parameters
from torchbay.errors import ContractError

P = ParamSpec("P")
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)

_CONTAINERS = (list, dict, set, tuple)


def _copy_containers(value: object, seen: dict[int, object]) -> object:
    """Copy lists, dicts and sets at any depth, but share what they hold: it may be a handle."""
    if value is REQUIRED:
        raise ContractError(
            "REQUIRED is inside a list, a dict or a tuple, where nothing can fill it in. "
            "Mark the whole init param as REQUIRED."
        )
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, list):
        items = seen[id(value)] = copy.copy(value)
        items[:] = [_copy_containers(item, seen) for item in value]
        return items
    if isinstance(value, dict):
        pairs = seen[id(value)] = copy.copy(value)
        pairs.update({key: _copy_containers(item, seen) for key, item in value.items()})
        return pairs
    if isinstance(value, set):
        return copy.copy(value)
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
        parts = [_copy_containers(item, seen) for item in value]
        return seen.setdefault(id(value), tuple.__new__(type(value), parts))
    return value


def _copy_of(name: str, value: object) -> object:
    try:
        return _copy_containers(value, {}) if isinstance(value, _CONTAINERS) else value
    except RecursionError:
        raise ContractError(
            f"The init param {name!r} is nested too deeply to be copied. Flatten it, or wrap it "
            "in an object, which is shared instead."
        ) from None


class InitParams(Mapping[str, object]):
    """A read-only mapping that hands out copies of its containers, so no reader can change it."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = {name: _copy_of(name, value) for name, value in values.items()}

    def __getitem__(self, name: str) -> object:
        return _copy_of(name, self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _read_only(values: Mapping[str, object]) -> Mapping[str, object]:
    return InitParams(values)


@attrs.frozen
class Spec(Generic[S_co]):
    """A class or a function, and the arguments to call it with, frozen. Make one with `of`."""

    #: The class or function to call.
    factory: Callable[..., S_co]
    #: Its arguments by name, in a read-only mapping that compares equal to a dict.
    init_params: Mapping[str, object] = attrs.field(factory=dict, converter=_read_only, hash=False)

    @staticmethod
    def of(factory: Callable[P, S], /, *args: P.args, **kwargs: P.kwargs) -> Spec[S]:
        """Freeze the call ``factory(*args, **kwargs)``. Type checkers check it as that call."""
        require_factory(factory)
        parameters = Parameters.of(factory)
        leading = parameters.of_kind(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        names = [each.name for each in leading]
        positional = dict(zip(names, args, strict=False))
        problems = [
            f"its init param {name!r} is given twice" for name in positional.keys() & kwargs
        ]
        if len(args) > len(names):
            problems.append(
                f"it has no named parameter for the arguments {short_repr(args[len(names) :])}: "
                "a spec stores arguments by name, so it cannot fill *args"
            )
        params = positional | kwargs
        _refuse_any(problems + parameters.problems(params), factory)
        return Spec(factory, params)

    def replace(self, /, **overrides: object) -> Spec[S_co]:
        """A new spec with these init params changed or added, checked against the factory."""
        parameters = Parameters.of(self.factory)
        params = parameters.merge(self.init_params, overrides)
        _refuse_any(parameters.problems(params), self.factory)
        return Spec(self.factory, params)

    def build(self) -> S_co:
        """Call the factory. Lists, dicts and sets among the arguments are fresh copies."""
        return Builder(self, qualified_name(self.factory)).without_overrides()()


class Builder(Generic[S]):
    """Calls a spec's factory, with the work that is the same for every call done beforehand."""

    def __init__(self, spec: Spec[S], label: str) -> None:
        self._factory, self._label = spec.factory, label
        self._parameters = Parameters.of(spec.factory)
        self._by_position = self._parameters.of_kind(Parameter.POSITIONAL_ONLY)
        values = dict(spec.init_params)
        has_containers = any(isinstance(value, _CONTAINERS) for value in values.values())
        self._params = spec.init_params if has_containers else values
        self._is_constant = not has_containers and not self._by_position
        # Overrides under these names need no check of their names.
        self._plain = {each.name for each in self._parameters.named if len(each.names) == 1}

    def without_overrides(self) -> Callable[[], S]:
        """The quickest way to call it again and again."""
        self._require_complete(self._params)
        if not self._is_constant:
            return lambda: self._call({**self._params})
        return functools.partial(self._factory, **self._params) if self._params else self._factory

    def build(self, overrides: Mapping[str, object]) -> S:
        """Call it with `overrides` on top. They are passed as they are, and not copied."""
        if self._plain.issuperset(overrides):
            params = {**self._params, **overrides}
        else:
            params = self._parameters.merge(self._params, overrides)
            if problems := self._parameters.problems(params):
                raise ContractError(listed(f"Cannot build {self._label}", problems))
        for value in params.values():
            if value is REQUIRED:
                self._require_complete(params)
        return self._call(params) if self._by_position else self._factory(**params)

    def _call(self, params: dict[str, object]) -> S:
        args = [params.pop(each.name, each.default) for each in self._by_position]
        return self._factory(*args, **params)

    def _require_complete(self, params: Mapping[str, object]) -> None:
        if missing := [name for name, value in params.items() if value is REQUIRED]:
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise ContractError(
                f"Cannot build {self._label}: no value was given for the REQUIRED init param(s) "
                f"{', '.join(map(repr, missing))}. Use registry.create(name, {keywords}) or "
                f"spec.replace({keywords})."
            )


def require_factory(factory: object) -> None:
    if not callable(factory):
        raise ContractError(
            f"{short_repr(factory)} is not a factory: a factory is a class or a function. "
            "If this is an instance, pass its class and the init params instead."
        )


def _refuse_any(problems: list[str], factory: object) -> None:
    if problems:
        raise ContractError(listed(f"Cannot make a spec of {qualified_name(factory)}", problems))
