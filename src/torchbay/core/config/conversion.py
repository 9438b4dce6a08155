"""Converting a config's values to the types that annotations name.

cattrs finds the hook for each type and walks the mappings. Its own hooks would take ``"False"``
for true, 2.5 for 2 and ``"abc"`` for three items, so stricter ones stand in front of them.
"""

import collections
import contextvars
import enum
import functools
import inspect
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping
from decimal import Decimal
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeAlias, get_args, get_origin

import cattrs
import typing_extensions
from cattrs.cols import is_namedtuple, mapping_structure_factory
from cattrs.gen.typeddicts import make_dict_structure_fn

from torchbay.core.config.annotations import base_that_takes, type_like, type_of
from torchbay.core.config.data import as_dict, as_list
from torchbay.core.config.problems import InvalidValueError, Problem, invalid, missing, problems_in
from torchbay.core.config.records import changed, default_of, init_params_of, is_record, is_same
from torchbay.core.config.scalars import of_unknown_type, to_choice, to_class
from torchbay.core.hints import is_literal, is_union
from torchbay.core.messages import short_repr
from torchbay.core.secrets import HIDDEN, is_secret_name, secrets_in, without
from torchbay.core.signatures import REQUIRED, Parameters

# Any: an annotation is whatever the typing module makes of it.
Hint: TypeAlias = Any

#: The class to make for each collection of like items.
_COLLECTIONS: dict[object, Callable[[list[object]], object]] = {
    **dict.fromkeys((list, abc.MutableSequence, abc.Sequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.MutableSet), set),
    **dict.fromkeys((frozenset, abc.Set), frozenset),
    collections.deque: collections.deque,
    tuple: tuple,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping, collections.OrderedDict)
_CONFIG_VALUES = (str, abc.MutableSequence, tuple, set, frozenset, abc.Mapping)
#: One number with a decimal comma, as 0,5 may be.
_DECIMAL_COMMA = re.compile(r"\s*[+-]?\d+,\d+([eE][+-]?\d+)?\s*")
#: Nobody writes the items of a list as in 0,001 or 1,000.
_ZEROS_AFTER_COMMA = re.compile(r"(?<![\d.])(0|[1-9]\d*),0\d")

#: What each union has made of each value of one config: the value, so that its id stays its own,
#: and the result or the error. Each member of an outer union would otherwise convert it again.
_unions: contextvars.ContextVar[dict[tuple[int, Hint], tuple[object, object]]] = (
    contextvars.ContextVar("unions")
)


def convert_config(
    factory: Callable[..., object], given: object, registered: Mapping[str, object]
) -> dict[str, object]:
    token = _unions.set({})
    try:
        return _convert_init_params(factory, given, registered)
    finally:
        _unions.reset(token)


def _convert_init_params(
    factory: Callable[..., object], given: object, registered: Mapping[str, object]
) -> dict[str, object]:
    """The given values, converted. With those that are registered they must be complete."""
    parameters, values = Parameters.of(factory), as_dict(given)
    converted: dict[str, object] = {}
    problems: list[Problem] = []
    for name, value in values.items():
        if not isinstance(name, str):
            problems += invalid(name, "must be the name of an init param, as text").problems
        elif unknown := parameters.unknown(name):
            problems.append(Problem(unknown, rule=""))
        else:
            try:
                converted[name] = _convert_param(factory, parameters, name, value, registered)
            except Exception as error:  # noqa: BLE001 - a nested class's own check may raise any
                found = problems_in(error, f".{name[:80]}")
                problems += _without_secrets(found, value, parameters.is_secret(name))
    for each in parameters.named:
        used = [name for name in each.names if name in values]
        if len(used) > 1:
            problems.append(Problem(f"it is given again as {used[1]!r}.", f".{used[0]}", ""))
        elif not used and each.default is REQUIRED and not registered.keys() & each.names:
            problems += problems_in(missing(), f".{each.name}")
    if problems:
        raise InvalidValueError(*problems)
    return converted


def _without_secrets(
    problems: abc.Iterable[Problem], value: object, is_secret: bool
) -> abc.Iterator[Problem]:
    secrets = secrets_in(value)  # A class's own check may quote one of them.
    for each in problems:
        if each.rule and (is_secret or is_secret_name(each.path)):
            yield Problem(f"{HIDDEN} {each.rule}.", each.path, rule="")
        else:
            yield Problem(without(secrets, each.message), each.path, each.rule)


def _convert_param(
    factory: Callable[..., object],
    parameters: Parameters,
    name: str,
    value: object,
    registered: Mapping[str, object],
) -> object:
    param = parameters.by_name.get(name, parameters.others)
    if value is REQUIRED or param is None or (value is None and param.default is None):
        return value
    hint = type_of(factory, param)
    if getattr(get_origin(hint), "__name__", None) == "Unpack":  # typing's, or its backport.
        hint = typing_extensions.get_type_hints(get_args(hint)[0]).get(name, Any)
    is_passed_on = param is parameters.others and hint in (Parameter.empty, Any, object)
    if is_passed_on and (base := base_that_takes(factory, name)):
        return _convert_param(base, Parameters.of(base), name, value, registered)
    present = [registered[each] for each in (name, *param.names) if each in registered]
    if hint is Parameter.empty or is_passed_on:
        if not isinstance(value, str):
            return value
        for example in (*present, param.default):
            if example is not None and example is not REQUIRED:
                return _converter().structure(value, type_like(example))
        return of_unknown_type(value)
    if _is_mapping(value) and (records := _records_in(hint)):
        record = present[0] if present else default_of(factory, param)
        if meant := [each for each in records if isinstance(record, _class_of(each))]:
            cls = meant[0] if type(record) is _class_of(meant[0]) else type(record)
            # Keys that this record lacks may be meant for another member of a union.
            unknown = Parameters.of(cls).unknown
            if _is_record(hint) or not any(unknown(str(key)) for key in as_dict(value)):
                return changed(record, _convert_init_params(cls, value, init_params_of(record)))
    return _converter().structure(value, hint)


def _is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, str) and value.lstrip()[:1] == "{")


def _records_in(hint: Hint) -> list[Hint]:
    if _is_alias(hint):
        return _records_in(_aliased(hint))
    if is_union(hint):
        return [each for member in get_args(hint) for each in _records_in(member)]
    return [hint] if _is_record(hint) else []


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=True)
    # cattrs looks these up before any test.
    for cls in (str, bytes, int, float, Decimal, Path, enum.Enum):
        converter.register_structure_hook(cls, to_class)
    hooks: dict[Callable[[Hint], bool], Callable[[Any, Hint], object]] = {
        # A later test goes before an earlier one.
        _is_class: lambda value, hint: to_class(value, _class_of(hint)),
        _is_unchecked: lambda value, hint: value,
        is_literal: lambda value, hint: to_choice(value, get_args(hint)),
        is_union: _to_union,
        lambda hint: _class_of(hint) in _COLLECTIONS: _to_collection,
        lambda hint: _class_of(hint) in _MAPPINGS: _to_mapping,
        _is_typed_dict: lambda value, hint: _typed_dict_hook(hint)(as_dict(value), hint),
        _is_record: _to_record,
        _is_alias: lambda value, hint: converter.structure(value, _aliased(hint)),
    }
    for test, hook in hooks.items():
        converter.register_structure_hook_func(test, hook)
    return converter


def _class_of(hint: Hint) -> Hint:
    origin: object = get_origin(hint)
    return hint if origin is None else origin


def _is_class(hint: Hint) -> bool:
    return inspect.isclass(_class_of(hint)) and _class_of(hint) is not typing.Annotated


def _is_unchecked(hint: Hint) -> bool:
    # A forward reference that is left is the inside of a recursive alias.
    return hint is Any or isinstance(hint, typing.TypeVar | typing.ForwardRef | str)


def _is_alias(hint: Hint) -> bool:
    return type(_class_of(hint)).__name__ == "TypeAliasType"  # typing's, or its backport.


def _aliased(hint: Hint) -> Hint:
    meant = _class_of(hint).__value__
    return meant[get_args(hint)] if get_args(hint) else meant


def _is_typed_dict(hint: Hint) -> bool:
    return typing_extensions.is_typeddict(_class_of(hint))


def _is_record(hint: Hint) -> bool:
    return is_record(_class_of(hint))


@functools.cache
def _typed_dict_hook(hint: Hint) -> Callable[[Any, Hint], object]:
    return make_dict_structure_fn(hint, _converter())


@functools.cache
def _dict_hook(key: Hint, item: Hint) -> Callable[[Any, Hint], dict[object, object]]:
    hint: Hint = types.GenericAlias(dict, (key, item))
    return mapping_structure_factory(hint, _converter())


def _to_mapping(value: object, hint: Hint) -> object:
    given = as_dict(value)
    converted = _dict_hook(*(get_args(hint) or (Any, Any)))(given, hint)
    if len(converted) < len(given):
        raise invalid(value, "has two keys that are equal after conversion")
    cls = _class_of(hint)
    pairs = (given, converted), (given.values(), converted.values())
    if all(_does_as_it_is(value, cls, *each) for each in pairs):
        return value
    return converted if inspect.isabstract(cls) else cls(converted)


def _to_collection(value: object, hint: Hint) -> object:
    cls, arguments = _class_of(hint), get_args(hint)
    if isinstance(value, cls) and not isinstance(value, _CONFIG_VALUES):
        return value  # An object from the program, such as a model's parameters.
    is_bare_text = isinstance(value, str) and value.lstrip()[:1] not in "[("
    if is_bare_text and _has_numbers(arguments) and _ZEROS_AFTER_COMMA.search(str(value)):
        raise _ambiguous_comma(value)
    items = as_list(value)
    is_fixed = cls is tuple and arguments and arguments[-1] is not ...
    converted = _to_items(items, arguments if is_fixed else (arguments[:1] or (Any,)) * len(items))
    return value if _does_as_it_is(value, cls, items, converted) else _COLLECTIONS[cls](converted)


def _does_as_it_is(
    value: object, cls: type, items: abc.Iterable[object], converted: abc.Iterable[object]
) -> bool:
    """Whether it is a container of the program's, such as a Counter, with nothing to convert."""
    is_plain = type(value) in (list, tuple, set, frozenset, dict) or isinstance(value, str)
    return not is_plain and isinstance(value, cls) and all(map(is_same, items, converted))


def _has_numbers(hints: tuple[Hint, ...]) -> bool:
    return any(
        each in (int, float, Decimal) or (is_union(each) and _has_numbers(get_args(each)))
        for each in hints
    )


def _ambiguous_comma(text: object) -> InvalidValueError:
    return invalid(
        text,
        "may be one number or a list. Write a number with a point and no comma, or a list in "
        "brackets, as in [0, 5]",
    )


def _to_items(items: list[object], hints: tuple[Hint, ...]) -> list[object]:
    if len(items) != len(hints):
        raise invalid(items, f"must have {len(hints)} item(s)")
    converted = []
    problems: list[Problem] = []
    for index, (item, hint) in enumerate(zip(items, hints, strict=True)):
        try:
            converted.append(_converter().structure(item, hint))
        except Exception as error:  # noqa: BLE001 - reported with the others
            problems += problems_in(error, f"[{index}]")
    if problems:
        raise InvalidValueError(*problems)
    return converted


def _to_record(value: object, hint: Hint) -> object:
    cls = _class_of(hint)
    if isinstance(value, cls):
        return value
    if is_namedtuple(cls) and not _is_mapping(value):
        items = as_list(value)
        if len(items) > len(cls._fields):
            raise invalid(items, f"must have at most {len(cls._fields)} item(s)")
        value = dict(zip(cls._fields, items, strict=False))
    return cls(**_convert_init_params(hint, value, {}))


def _to_union(value: object, hint: Hint) -> object:
    if not isinstance(value, Mapping | abc.MutableSequence | tuple) or not value:
        return _to_member(value, hint)
    known, key = _unions.get(), (id(value), hint)
    if key not in known:
        try:
            known[key] = value, _to_member(value, hint)
        except InvalidValueError as error:
            known[key] = value, error
    if isinstance(result := known[key][1], InvalidValueError):
        raise InvalidValueError(*result.problems)
    return result


def _to_member(value: object, hint: Hint) -> object:
    members = sorted(get_args(hint), key=_precedence)
    if bool in members and isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return to_class(value, bool)  # Even beside `str`, because the text "False" is truthy.
    if type(value) in members or Any in members:
        return value
    has_list = any(_class_of(each) in _COLLECTIONS for each in members)
    has_fraction = float in members or Decimal in members
    if has_list and has_fraction and isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        raise _ambiguous_comma(value)
    fits: dict[Hint, object] = {}
    failures: list[list[Problem]] = []
    for member in members:
        if fits and not _is_record(member):
            continue
        try:
            converted = _converter().structure(value, member)
        except Exception as error:  # noqa: BLE001 - the next member may fit
            failures += [] if member is type(None) else [list(problems_in(error))]
            continue
        if not _is_record(member) or converted is value:
            return converted
        fits[member] = converted
    if len(fits) > 1:
        raise invalid(value, f"fits each of {_shown(fits)}. Add a field that only one of them has")
    if fits:
        return fits.popitem()[1]
    # A member that failed only further in is the one that was meant.
    meant = [each for each in failures if any(problem.path for problem in each)] or failures
    if len(meant) == 1:
        raise InvalidValueError(*meant[0])
    reasons = dict.fromkeys(f"{each[0].path} {each[0].message}".strip() for each in meant)
    rule = f"fits none of {_shown(get_args(hint))}"
    message = f"{short_repr(value)} {rule}: {' '.join(reasons)}"
    raise InvalidValueError(Problem(message[:1000], rule=rule))


def _precedence(hint: Hint) -> tuple[int, str]:
    """Narrow types go first, since any text is a path. Python treats a union's order as moot."""
    cls = _class_of(hint)
    if is_literal(hint) or (inspect.isclass(cls) and issubclass(cls, enum.Enum)):
        return 0, str(hint)
    narrow = [type(None), int, float, bool]
    if cls in narrow:
        return 1 + narrow.index(cls), ""
    takes_any_text = cls in _COLLECTIONS or (inspect.isclass(cls) and issubclass(cls, os.PathLike))
    return 5 + takes_any_text + (cls in _COLLECTIONS), str(hint)


def _shown(hints: abc.Iterable[Hint]) -> str:
    return ", ".join(map(inspect.formatannotation, hints)).replace("NoneType", "None")
