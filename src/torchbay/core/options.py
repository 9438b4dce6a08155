"""Checks on the plain values that users pass as options."""

import contextlib
import math
import numbers

from torchbay.core.messages import short_repr
from torchbay.errors import MisconfigurationException


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, bool) and isinstance(value, numbers.Integral):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    remedy = f"{least} or more" if most is None else f"one from {least} to {most}"
    raise MisconfigurationException(
        f"{name}={short_repr(value)}: this must be a whole number. Pass {remedy}."
    )


def positive_number(name: str, value: object, most: float | None = None) -> float:
    number = math.nan
    if not isinstance(value, bool) and isinstance(value, numbers.Real):
        with contextlib.suppress(OverflowError):  # Too large for a float, and so refused below.
            number = float(value)
    if not 0 < number < math.inf or (most is not None and number > most):
        limit = "" if most is None else f" and at most {most:g}"
        raise MisconfigurationException(
            f"{name}={short_repr(value)}: this must be a finite number. Pass one above 0{limit}."
        )
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise MisconfigurationException(
            f"{name}={short_repr(value)}: this must be a bool. Pass True or False."
        )
    return value
