"""The ways in which a check can end, and what it sends back."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import attrs

Status: TypeAlias = Literal["passed", "failed", "skipped"]


@attrs.frozen
class Fault:
    """Something wrong, and the operator that is to blame, if one is."""

    operator: str | None
    detail: str
    #: A Python expression of ``worker`` that shows the fault again.
    reproduction: str = ""
    #: Whether it ended the process.
    is_fatal: bool = False


@attrs.define
class Coverage:
    """What the checks have tried."""

    device_type: str | None = None
    operators: set[str] = attrs.Factory(set)
    calls: int = 0
    dtypes: set[str] = attrs.Factory(set)
    roundings: set[str] = attrs.Factory(set)

    def add(self, other: "Coverage") -> None:
        self.device_type = self.device_type or other.device_type
        self.operators |= other.operators
        self.calls += other.calls
        self.dtypes |= other.dtypes
        self.roundings |= other.roundings


@attrs.frozen
class Outcome:
    status: Status
    #: Of a pass or a skip. A failure has faults instead.
    detail: str = ""
    faults: tuple[Fault, ...] = ()
    coverage: Coverage = attrs.Factory(Coverage)
    #: The cause may be this process's earlier runs, as where only one process can hold a card.
    needs_new_process: bool = False


class CheckFailedError(Exception):
    """The backend did something wrong. The message says what."""


class NotApplicableError(Exception):
    """The check cannot be made. The message says why."""


class OperatorError(Exception):
    """Operators went wrong. Only the first fault of each is kept."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        first: dict[str | None, Fault] = {}
        for fault in faults:
            first.setdefault(fault.operator, fault)
        self.faults = tuple(first.values())
        super().__init__("; ".join(fault.detail for fault in self.faults))


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)
