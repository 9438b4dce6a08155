"""What is wrong in a config, and where."""

from collections.abc import Iterator

import attrs
from cattrs.errors import ClassValidationError, ForbiddenExtraKeysError, IterableValidationError

from torchbay.core.messages import describe_error, short_repr


@attrs.frozen
class Problem:
    message: str
    #: From the value that was being converted down to the wrong part, as in ``.sizes[2]``.
    path: str = ""
    #: The message less the value, for where that is a secret; empty if it shows no value.
    rule: str = "is not valid"


class InvalidValueError(Exception):
    """A value cannot be converted."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems


def invalid(value: object, rule: str) -> InvalidValueError:
    return InvalidValueError(Problem(f"{short_repr(value)} {rule}.", rule=rule))


def problems_in(error: Exception, path: str = "") -> Iterator[Problem]:
    """Each problem in an error of ours, of cattrs, or of a class that was being built."""
    if isinstance(error, InvalidValueError):
        yield from (attrs.evolve(each, path=path + each.path) for each in error.problems)
    elif isinstance(error, IterableValidationError):
        items, others = error.group_exceptions()
        for each, item in items:
            yield from problems_in(each, f"{path}[{short_repr(item.index)}]")
        for each in others:
            yield from problems_in(each, path)
    elif isinstance(error, ClassValidationError):  # cattrs converts TypedDicts.
        fields, others = error.group_exceptions()
        for each, field in fields:
            cause = missing() if isinstance(each, KeyError) else each
            yield from problems_in(cause, f"{path}.{field.name}")
        for each in others:
            yield from problems_in(each, path)
    elif isinstance(error, ForbiddenExtraKeysError):
        for key in sorted(map(short_repr, error.extra_fields)):
            yield Problem(f"{error.cl.__name__} has no key {key}.", path)
    else:
        yield Problem(describe_error(error), path)


def missing() -> InvalidValueError:
    return InvalidValueError(Problem("this is required, and has no default.", rule=""))
