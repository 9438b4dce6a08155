"""Finding the type of an init param. Only those that a config gives are ever evaluated."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from inspect import Parameter
from pathlib import PurePath
from typing import Any, TypeVar, get_args, get_origin

from typing_extensions import get_type_hints

from torchbay.core.config.problems import InvalidValueError, Problem
from torchbay.core.messages import describe_error
from torchbay.core.parameters import InitParam, without_type_arguments


# Any, throughout: an annotation is whatever the typing module makes of it.
def type_of(factory: Callable[..., object], param: InitParam) -> Any:
    """The evaluated annotation; ``Parameter.empty`` if there is none."""
    if param.annotation is Parameter.empty:
        return Parameter.empty
    holder = types.SimpleNamespace(__annotations__={"value": param.annotation})
    try:
        hint = get_type_hints(holder, {}, _namespace(factory, param.name))["value"]
    except Exception as error:
        message = (
            f"its annotation {param.annotation!r} cannot be evaluated ({describe_error(error)}). "
            "Import the type at the top of the module, outside `if TYPE_CHECKING`."
        )
        raise InvalidValueError(Problem(message)) from error
    return _with_type_arguments(
        hint.type if isinstance(hint, dataclasses.InitVar) else hint, factory
    )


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
    if isinstance(hint, TypeVar):
        return arguments.get(hint, hint.__bound__ or Any)
    if get_origin(hint) is not None and (inner := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(each, Any) for each in inner)]
    return hint
