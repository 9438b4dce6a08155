"""Checks on the plain values that users pass as options."""

import math
import numbers

from torchbay.errors import MisconfigurationException


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise MisconfigurationException(
            f"{name}={value!r}: this must be a whole number. Pass {least} or more."
        )
    return int(value)


def positive_number(name: str, value: object) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if is_number and isinstance(value, numbers.Real) else math.nan
    if not 0 < number < math.inf:
        raise MisconfigurationException(
            f"{name}={value!r}: this must be a finite number. Pass one above 0."
        )
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise MisconfigurationException(f"{name}={value!r}: this is a switch. Pass True or False.")
    return value
