"""Converting single values. Text is parsed, and nothing is rounded or read as merely truthy."""

import contextlib
import datetime
import enum
import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path, PurePath
from typing import Any

from torchbay.core.config.problems import InvalidValueError, Problem, invalid
from torchbay.core.hints import Undefined
from torchbay.core.messages import did_you_mean, qualified_name, short_repr

_BOOLS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_NONES = ("none", "null")
_MOST_DIGITS = 1000
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?")
#: All that a parser of TOML, YAML or JSON gives.
_PARSED = (str, bytes, int, float, list, dict, datetime.date, datetime.time, type(None))


# Any: each branch calls the class in the way that its own kind of class is called.
def to_class(value: object, cls: Any) -> object:
    """`value` as an instance of a class that has no parts to convert."""
    if issubclass(cls, enum.Enum):
        return to_choice(value, list(cls.__members__.values()), cls)
    if cls is type(None):
        return _to_none(value)
    for base, parse in _PARSERS.items():
        if issubclass(cls, base):
            return cls(parse(value))
    if cls is os.PathLike or issubclass(cls, PurePath):
        return _to_path(value, Path if cls is os.PathLike else cls)
    if issubclass(cls, datetime.date | datetime.time) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return cls.fromisoformat(value.strip())
        raise invalid(value, f"must be a {cls.__name__} in ISO 8601 form")
    return _as_it_is(value, cls)


def to_choice(value: object, choices: Sequence[object], cls: type | None = None) -> object:
    """One of a Literal's values. An enum's member is chosen by its value or else by its name."""
    if cls is not None and isinstance(value, cls):
        return value
    plain = [each.value if isinstance(each, enum.Enum) else each for each in choices]
    spellings = [
        *zip(choices, choices, strict=True),
        *zip(plain, choices, strict=True),
        *((each.name, each) for each in choices if isinstance(each, enum.Enum)),
    ]
    for spelling, choice in spellings:
        if type(value) is type(spelling) and value == spelling:
            return choice
    for spelling, choice in spellings:
        with contextlib.suppress(InvalidValueError):  # It is not this choice; it may be the next.
            if not isinstance(spelling, enum.Enum) and to_class(value, type(spelling)) == spelling:
                return choice
    names = [
        each.name if isinstance(each, enum.Enum) and not isinstance(bare, str) else bare
        for each, bare in zip(choices, plain, strict=True)
    ]
    guess = did_you_mean(value, (each for each, _ in spellings if type(each) is str))
    shown = ", ".join(map(short_repr, names))
    rule = f"must be one of {shown}"
    if isinstance(value, bool) and any(str(each).lower() in _BOOLS for each, _ in spellings):
        rule += ". In a file, put it in quotes, because YAML reads on, off, yes and no as bools"
        guess = ""
    raise InvalidValueError(Problem(f"{short_repr(value)} {rule}.{guess}", rule=rule))


def of_unknown_type(text: str) -> str:
    """Text stays text, unless it may as well be a number or a bool from a command line."""
    word = text.strip().lower()
    if word in ("true", "false") or _NUMBER.fullmatch(word):
        raise invalid(
            text,
            "may be meant as text, a number or a bool, and this init param has no type to tell. "
            "Annotate it, or register a value of the right type. In a file, a number or a bool "
            "can also go without quotes, as in 0.001",
        )
    return text


def _to_none(value: object) -> object:
    if value is None or (isinstance(value, str) and value.strip().lower() in _NONES):
        return None
    raise invalid(value, "must be null")


def _to_bool(value: object) -> bool:
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and value.strip().lower() in _BOOLS:
        return _BOOLS[value.strip().lower()]
    raise invalid(value, "must be true or false")


def _to_int(value: object) -> int:
    if not isinstance(value, bool) and isinstance(value, numbers.Integral):
        return int(value)
    # As a decimal, because a float would round '9007199254740993' and '1.0000000000000000001'.
    number = _decimal(value)
    if number is None or not number.is_finite() or number != number.to_integral_value():
        raise invalid(value, "must be a whole number")
    if number.adjusted() >= _MOST_DIGITS:
        raise invalid(value, f"must have at most {_MOST_DIGITS} digits")
    return int(number)


def _to_float(value: object) -> float:
    number = _to_decimal(value)
    if number.is_finite() and math.isinf(float(number)):
        raise invalid(value, "is too large for a float")
    return float(number)


def _to_decimal(value: object) -> Decimal:
    if (number := _decimal(value)) is None:
        hint = ", with a point and no comma" if isinstance(value, str) and "," in value else ""
        raise invalid(value, f"must be a number{hint}")
    return number


def _decimal(value: object) -> Decimal | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, str | int | Decimal):
        with contextlib.suppress(InvalidOperation):
            return Decimal(value)
    elif isinstance(value, numbers.Real):
        return Decimal(repr(float(value)))
    return None


def _to_str(value: object) -> str:
    if not isinstance(value, str):
        # YAML has already made 1.1 of 1.10, and False of no, so the text cannot be had back.
        raise invalid(value, "must be text. In a file, put it in quotes")
    return value.value if isinstance(value, enum.Enum) else value


def _to_path(value: object, cls: type[PurePath]) -> PurePath:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise invalid(value, "must be a path, as text that is not empty")
    # A pure path may be another machine's. Path.expanduser would refuse a name such as ~backup.
    is_local_text = isinstance(value, str) and issubclass(cls, Path)
    return cls(os.path.expanduser(value) if is_local_text else value)  # noqa: PTH111


def _as_it_is(value: object, cls: type) -> object:
    if isinstance(cls, Undefined):
        if isinstance(value, _PARSED):
            raise invalid(
                value,
                f"cannot be converted, because {cls.__name__!r} is not defined at run time. "
                "Import it at the top of the factory's module, outside `if TYPE_CHECKING`",
            )
        return value
    try:
        fits = isinstance(value, cls)
    except TypeError:  # A Protocol that only type checkers can check.
        fits = not isinstance(value, _PARSED)
    if not fits:
        raise invalid(
            value,
            f"is not a {qualified_name(cls)}, and a config cannot make one. Pass the object "
            "itself, or leave it out and use spec.replace",
        )
    return value


# bool comes before int, of which it is a subclass.
_PARSERS: dict[type, Callable[[object], object]] = {
    bool: _to_bool,
    int: _to_int,
    float: _to_float,
    Decimal: _to_decimal,
    str: _to_str,
}
