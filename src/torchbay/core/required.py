"""The marker of an init param that is given later."""

import enum
from typing import Any, Final


class _Required(enum.Enum):  # An enum member is still itself after a copy or a pickle.
    REQUIRED = enum.auto()

    def __repr__(self) -> str:
        return "REQUIRED"

    __str__ = __repr__


# Any: it stands in for a value of whichever type, under every type checker.
#: Marks an init param that `Registry.create` or `Spec.replace` gives later.
REQUIRED: Final[Any] = _Required.REQUIRED
