"""A factory and its arguments, frozen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Generic, ParamSpec, TypeVar

import attrs

from torchbay.core.copying import CONTAINERS, copy_of
from torchbay.core.messages import listed, qualified_name, short_repr
from torchbay.core.secrets import safe_repr, secrets_in
from torchbay.core.signatures import REQUIRED, Parameters
from torchbay.core.value_types import ValueTypes
from torchbay.errors import ContractError

P = ParamSpec("P")
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)


class InitParams(Mapping[str, object]):
    """A read-only mapping that hands out copies of its containers, so no reader can change it."""

    def __init__(self, factory: Callable[..., object], values: Mapping[str, object]) -> None:
        self._factory = factory
        self._values = {name: copy_of(name, value) for name, value in values.items()}

    def __getitem__(self, name: str) -> object:
        return copy_of(name, self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        shown = _shown(self._factory, self._values)
        return f"{{{', '.join(f'{name!r}: {text}' for name, text in shown.items())}}}"


@attrs.frozen
class Spec(Generic[S_co]):
    """A class or a function, and the arguments to call it with, frozen. Make one with `of`."""

    #: The class or function to call.
    factory: Callable[..., S_co] = attrs.field(repr=safe_repr)
    #: Its arguments by name, in a read-only mapping that compares equal to a dict.
    init_params: Mapping[str, object] = attrs.field(factory=dict, hash=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "init_params", InitParams(self.factory, self.init_params))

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
                f"it has no named parameter for the last {len(args) - len(names)} argument(s): "
                "a spec stores arguments by name, so it cannot fill *args"
            )
        params = positional | kwargs
        problems += parameters.problems(params) + ValueTypes(factory, parameters).problems(params)
        _refuse_any(problems, factory)
        return Spec(factory, params)

    def replace(self, /, **overrides: object) -> Spec[S_co]:
        """A new spec with these init params changed or added, checked against the factory."""
        parameters = Parameters.of(self.factory)
        params = parameters.merge(self.init_params, overrides)
        wrong_types = ValueTypes(self.factory, parameters).problems(overrides)
        _refuse_any(parameters.problems(params) + wrong_types, self.factory)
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
        has_containers = any(isinstance(value, CONTAINERS) for value in values.values())
        self._params = spec.init_params if has_containers else values
        self._is_constant = not has_containers and not self._by_position
        self._types = ValueTypes(spec.factory, self._parameters)
        #: For each name that has been overridden, the classes of value that need no more checks.
        self._safe: dict[str, tuple[type, ...]] = {}

    def without_overrides(self) -> Callable[[], S]:
        """The quickest way to call it again and again."""
        self._require_complete(self._params)
        if not self._is_constant:
            return lambda: self._call({**self._params})
        return functools.partial(self._factory, **self._params) if self._params else self._factory

    def build(self, overrides: Mapping[str, object]) -> S:
        """Call it with `overrides` on top. They are passed as they are, and not copied."""
        for name, value in overrides.items():
            if not isinstance(value, self._safe.get(name, ())):
                params = self._checked(overrides)
                break
        else:
            params = {**self._params, **overrides}
        for value in params.values():
            if value is REQUIRED:
                self._require_complete(params)
        return self._call(params) if self._by_position else self._factory(**params)

    def _checked(self, overrides: Mapping[str, object]) -> dict[str, object]:
        params = self._parameters.merge(self._params, overrides)
        if problems := self._parameters.problems(params) + self._types.problems(overrides):
            raise ContractError(listed(f"Cannot build {self._label}", problems))
        for each in self._parameters.named:
            if each.name in overrides and len(each.names) == 1:
                self._safe[each.name] = self._types.expected(each).classes
        return params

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


def shown_params(spec: Spec[object]) -> dict[str, str]:
    """The repr of each init param, with the secrets hidden."""
    return _shown(spec.factory, spec.init_params)


def secrets_of(spec: Spec[object]) -> set[str | bytes]:
    """The text that must be kept out of any message about a spec."""
    parameters = Parameters.of(spec.factory)
    return secrets_in(spec.factory).union(
        *(
            secrets_in(value, is_secret=parameters.is_secret(name))
            for name, value in spec.init_params.items()
        )
    )


def _shown(factory: Callable[..., object], values: Mapping[str, object]) -> dict[str, str]:
    parameters = Parameters.of(factory)
    return {name: parameters.show(name, value, safe_repr) for name, value in values.items()}


def require_factory(factory: object) -> None:
    if not callable(factory):
        raise ContractError(
            f"{short_repr(factory)} is not a factory: a factory is a class or a function. "
            "If this is an instance, pass its class and the init params instead."
        )


def _refuse_any(problems: list[str], factory: object) -> None:
    if problems:
        raise ContractError(listed(f"Cannot make a spec of {qualified_name(factory)}", problems))
