"""Evaluating the annotation of one init param, with the names that it could see."""

import collections
import collections.abc
import inspect
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import typing_extensions
from typing_extensions import Format, get_annotations, get_type_hints

from torchbay.core.signatures import callee_of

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
def evaluated(factory: Callable[..., object], name: str, annotation: object) -> Any:
    """The type that the annotation of a factory's parameter stands for. Any error may come out."""
    if type(annotation) is type:
        return annotation
    import dataclasses  # Not above, because `import torchbay` has a time budget.

    hint = _evaluate(annotation, _namespace(factory, name))
    hint = hint.type if isinstance(hint, dataclasses.InitVar) else hint
    return _with_type_arguments(hint, factory)


def is_literal(hint: object) -> bool:
    return get_origin(hint) in (typing.Literal, typing_extensions.Literal)


def is_union(hint: object) -> bool:
    return get_origin(hint) in (typing.Union, types.UnionType)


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
    if (inner := callee_of(inspect.unwrap(factory))) is not factory:
        return _namespace(inner, name)
    if inspect.isroutine(factory):
        return collections.ChainMap(_type_parameters(factory), getattr(factory, "__globals__", {}))
    cls = factory if isinstance(factory, type) else type(factory)
    # attrs and dataclasses write one __init__ for the fields of every base class.
    init = next(base for base in cls.__mro__ if "__init__" in vars(base))
    is_generated = {"__attrs_attrs__", "__dataclass_fields__"} & vars(init).keys()
    owners = [
        base
        for base in (cls.__mro__ if is_generated else ())
        if {name, f"_{name}"} & get_annotations(base, format=Format.FORWARDREF).keys()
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
