"""Classes with fields, and changing some fields of an instance while the others stay."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from cattrs.cols import is_namedtuple

from torchbay.core.config.problems import InvalidValueError, Problem
from torchbay.core.signatures import InitParam, Parameters, keywords_of, without_type_arguments


def is_record(cls: object) -> bool:
    return inspect.isclass(cls) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or is_namedtuple(cls)
        or hasattr(cls, "__pydantic_fields__")
    )


def default_of(factory: Callable[..., object], param: InitParam) -> object:
    """What the factory would use if it were not given this; a default factory is called."""
    field = _fields(without_type_arguments(factory)).get(param.name, ("", None))[1]
    default = getattr(field, "default", None)
    if getattr(default, "takes_self", None) is False:  # An attrs.Factory.
        return getattr(default, "factory")()  # noqa: B009 - attrs's stubs hide this class
    make = getattr(field, "default_factory", None)
    needs_others = getattr(field, "default_factory_takes_validated_data", False)
    return make() if callable(make) and not needs_others else param.default


def init_params_of(record: object) -> dict[str, object]:
    """The keywords that would make this record again, as far as its fields show them."""
    taken = Parameters.of(type(record)).by_name
    values = {
        keyword: getattr(record, attribute)
        for keyword, (attribute, _) in _fields(type(record)).items()
        if keyword in taken and hasattr(record, attribute)
    }
    return values | (getattr(record, "__pydantic_extra__", None) or {})


def changed(record: object, changes: Mapping[str, object]) -> object:
    """A new record with these changes. It is refused if any other field would change too."""
    parameters, old = Parameters.of(type(record)), init_params_of(record)
    params = parameters.merge(old, changes)
    lost = [each.name for each in parameters.named if params.keys().isdisjoint(each.names)]
    if not lost:
        made = type(record)(**params)
        new = init_params_of(made)  # A converter has now run twice on each field that was kept.
        lost = [key for key in params if key not in changes and not is_same(old[key], new[key])]
    if lost:
        message = "its present value cannot be kept while other fields are set, so give it too."
        raise InvalidValueError(*(Problem(message, f".{name}", rule="") for name in lost))
    return made


def is_same(old: object, new: object) -> bool:
    """Whether `old` does as well as `new`: it is equal and of that type, or an int for a float."""
    if old is new:
        return True
    try:
        return isinstance(old, (int, float) if type(new) is float else type(new)) and bool(
            old == new
        )
    except (ValueError, RuntimeError):  # Arrays and tensors have no single answer.
        return False


# Any: each library has its own class of field.
def _fields(cls: Any) -> dict[str, tuple[str, Any]]:
    """The attribute and the field behind each keyword."""
    if not is_record(cls):
        return {}
    if attrs.has(cls):
        return {each.alias: (each.name, each) for each in attrs.fields(cls)}
    if hasattr(cls, "__pydantic_fields__"):
        fields = cls.__pydantic_fields__.items()
        return {keywords_of(cls, name)[0]: (name, field) for name, field in fields}
    if dataclasses.is_dataclass(cls):
        return {each.name: (each.name, each) for each in dataclasses.fields(cls)}
    return {name: (name, None) for name in cls._fields}
