"""Copying the containers in an init param, so that no instance changes it for another.

A subclass's own methods are never called. They may count, convert or refuse what they are given,
and `copy.copy` would call them too. Only its base class in the standard library reads and fills it.
"""

from collections import OrderedDict, defaultdict
from typing import Any

from torchbay.core.signatures import REQUIRED
from torchbay.errors import ContractError

CONTAINERS = (list, dict, set, tuple)

_BASES = (OrderedDict, defaultdict, *CONTAINERS)
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)


def copy_of(name: str, value: object) -> object:
    """Copy containers at any depth, but share what else they hold: it may be a handle."""
    try:
        return _copy(value, {}) if isinstance(value, CONTAINERS) else value
    except RecursionError:
        raise ContractError(
            f"The init param {name!r} is nested too deeply to be copied. Flatten it, or wrap it "
            "in an object, which is shared instead."
        ) from None


# Any, throughout: which of the base classes a value has is known only at run time.
def _copy(value: Any, seen: dict[int, object]) -> object:
    if value is REQUIRED:
        raise ContractError(
            "REQUIRED is inside a list, a dict or a tuple, where nothing can fill it in. "
            "Mark the whole init param as REQUIRED."
        )
    if not issubclass(type(value), CONTAINERS):
        return value
    cls: Any = type(value)
    if id(value) in seen:
        return seen[id(value)]
    base = cls if cls in CONTAINERS else _base_that_can_copy(value)
    if base is None:
        return value

    if base is tuple:
        parts = [_copy(item, seen) for item in tuple.__iter__(value)]
        made = seen.setdefault(id(value), base.__new__(cls, parts))
    else:
        made = seen[id(value)] = base.__new__(cls)
        _fill(base, made, value, seen)
    if cls not in CONTAINERS:
        _attributes(made).update(_attributes(value))
    return made


def _fill(base: Any, made: Any, value: Any, seen: dict[int, object]) -> None:
    if base is list:
        base.extend(made, [_copy(item, seen) for item in base.__iter__(value)])
    elif base is set:
        base.update(made, value)
    else:
        if base is defaultdict:
            base.__init__(made, value.default_factory)
        for key, item in base.items(value):
            base.__setitem__(made, key, _copy(item, seen))


def _base_that_can_copy(value: object) -> Any:
    """``None`` for a subclass with more state than that base knows, which is shared whole."""
    cls, attributes = type(value), _attributes(value)
    if attributes is value or any(type(each) not in _IMMUTABLE for each in attributes.values()):
        return None
    if any(vars(each).get("__slots__") for each in cls.__mro__):
        return None
    base: Any = next(each for each in _BASES if issubclass(cls, each))
    try:
        base.__new__(cls)
    except TypeError:  # It is written in C, as torch.Size is.
        return None
    return base


def _attributes(value: object) -> dict[str, object]:
    try:
        attributes: dict[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes
