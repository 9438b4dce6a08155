"""Finding the type of an init param. Only those that a config gives are ever evaluated."""

import enum
import types
from collections.abc import Callable
from inspect import Parameter
from pathlib import PurePath
from typing import Any

import attrs

from torchbay.core.config.problems import InvalidValueError, Problem
from torchbay.core.hints import evaluated
from torchbay.core.messages import describe_error, short_repr
from torchbay.core.signatures import InitParam, Parameters, callee_of, without_type_arguments


# Any, throughout: an annotation is whatever the typing module makes of it.
def type_of(factory: Callable[..., object], param: InitParam) -> Any:
    """The evaluated annotation; ``Parameter.empty`` if there is none."""
    annotation = param.annotation
    if annotation is Parameter.empty:
        annotation = _declared_type(factory, param.name)
    if annotation is Parameter.empty:
        return Parameter.empty
    try:
        return evaluated(factory, param.name, annotation)
    except Exception as error:
        shown = short_repr(annotation)
        message = f"its annotation {shown} cannot be evaluated ({describe_error(error)})."
        raise InvalidValueError(Problem(message)) from error


def base_that_takes(factory: Callable[..., object], name: str) -> type | None:
    """The class to which ``**kwargs`` would pass this keyword on: a base, or a method's own."""
    cls = callee_of(factory)
    bases = cls.__mro__[1:-1] if isinstance(cls, type) else ()
    if isinstance(cls, types.MethodType) and isinstance(cls.__self__, type):
        bases = cls.__self__.__mro__[:-1]
    return next((base for base in bases if name in Parameters.of(base).by_name), None)


def type_like(example: object) -> Any:
    """The type to give text for a parameter that has no annotation, going by a value of it."""
    if isinstance(example, bool | float | enum.Enum | PurePath):
        return type(example)
    if isinstance(example, int):
        return int | float  # `scale=1` does not say that 0.5 is wrong.
    if type(example) in (list, tuple) and isinstance(example, list | tuple):
        item = type_like(example[0]) if example else Any
        return types.GenericAlias(type(example), item if type(example) is list else (item, ...))
    return Any


def _declared_type(factory: Callable[..., object], name: str) -> object:
    """attrs drops a field's annotation from ``__init__`` for a converter such as ``int``."""
    cls = without_type_arguments(factory)
    for field in attrs.fields(cls) if isinstance(cls, type) and attrs.has(cls) else ():
        if field.alias == name and isinstance(field.converter, type):
            return field.type or field.converter
    return Parameter.empty
