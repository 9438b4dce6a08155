"""Finding the type of an init param. Only those that a config gives are ever evaluated."""

import collections
import collections.abc
import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path, PurePath
from typing import Any, TypeVar, get_args, get_origin

import attrs
from typing_extensions import get_type_hints

from torchbay.core.config.problems import InvalidValueError, Problem
from torchbay.core.messages import describe_error, short_repr
from torchbay.core.signatures import InitParam, Parameters, without_type_arguments

# Modules often import these only for type checkers, as torch's schedulers do.
_STANDARD_NAMES: dict[str, object] = {
    **vars(typing),
    **vars(collections.abc),
    "Path": Path,
}


class Undefined(type):
    """Stands for a type that exists only for type checkers, so that the rest of a union works."""

    def __getitem__(cls, arguments: object) -> "Undefined":
        return cls

    def __getattr__(cls, name: str) -> "Undefined":
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


# Any, throughout: an annotation is whatever the typing module makes of it.
def type_of(factory: Callable[..., object], param: InitParam) -> Any:
    """The evaluated annotation; ``Parameter.empty`` if there is none."""
    annotation = param.annotation
    if annotation is Parameter.empty:
        annotation = _declared_type(factory, param.name)
    if annotation is Parameter.empty:
        return Parameter.empty
    try:
        hint = _evaluate(annotation, _namespace(factory, param.name))
    except Exception as error:
        shown = short_repr(annotation)
        message = f"its annotation {shown} cannot be evaluated ({describe_error(error)})."
        raise InvalidValueError(Problem(message)) from error
    hint = hint.type if isinstance(hint, dataclasses.InitVar) else hint
    return _with_type_arguments(hint, factory)


def base_that_takes(factory: Callable[..., object], name: str) -> type | None:
    """The base class to which ``**kwargs`` would pass this keyword on."""
    cls = without_type_arguments(factory)
    bases = cls.__mro__[1:-1] if isinstance(cls, type) else ()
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


def _evaluate(annotation: object, namespace: collections.ChainMap[str, Any]) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    while True:
        try:
            return get_type_hints(holder, {}, namespace)["value"]
        except NameError as error:
            if not error.name or error.name in namespace:
                raise
            stand_in = _STANDARD_NAMES.get(error.name) or Undefined(error.name, (), {})
            namespace = namespace.new_child({error.name: stand_in})


def _namespace(factory: Callable[..., object], name: str) -> collections.ChainMap[str, Any]:
    """The names that the annotation could see where it was written."""
    factory = inspect.unwrap(without_type_arguments(factory))
    if isinstance(factory, functools.partial):
        return _namespace(factory.func, name)
    if inspect.isroutine(factory):
        return collections.ChainMap(_type_parameters(factory), getattr(factory, "__globals__", {}))
    cls = factory if isinstance(factory, type) else type(factory)
    # attrs and dataclasses write one __init__ for the fields of every base class.
    init = next(base for base in cls.__mro__ if "__init__" in vars(base))
    is_generated = {"__attrs_attrs__", "__dataclass_fields__"} & vars(init).keys()
    owners = [
        base
        for base in (cls.__mro__ if is_generated else ())
        if {name, f"_{name}"} & inspect.get_annotations(base).keys()
    ]
    scopes: list[dict[str, Any]] = []
    for base in (*owners, init, *cls.__mro__):
        module = sys.modules.get(base.__module__)
        nested = {key: each for key, each in vars(base).items() if isinstance(each, type)}
        scopes += [_type_parameters(base), nested, vars(module) if module else {}]
    return collections.ChainMap(*scopes, {cls.__name__: cls})


def _type_parameters(owner: object) -> dict[str, Any]:
    return {each.__name__: each for each in getattr(owner, "__type_params__", ())}


def _with_type_arguments(hint: Any, factory: Callable[..., object]) -> Any:
    """``list[int]`` for a field ``list[T]`` of ``Box[int]``."""
    variables = getattr(get_origin(factory), "__parameters__", ())
    arguments = dict(zip(variables, get_args(factory), strict=False))
    if type(hint) is TypeVar:  # On Python 3.10, isinstance also holds for Unpack[...].
        return arguments.get(hint, hint.__bound__ or Any)
    if get_origin(hint) is not None and (inner := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(each, Any) for each in inner)]
    return hint
