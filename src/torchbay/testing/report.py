"""What the kit finds: the ways in which a check can end, and the report of them all."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import attrs


@attrs.frozen
class CheckResult:
    """The outcome of one check."""

    #: The check's name.
    name: str
    #: Whether it passed, failed or was skipped.
    status: Literal["passed", "failed", "skipped"]
    #: What was seen, what went wrong, or why it was skipped.
    detail: str
    #: What to do about a failure; otherwise empty.
    remedy: str = ""
    #: ``contract``, ``runtime``, ``operators``, ``models`` or ``distributed``.
    group: str = ""
    #: A Python program that reproduces a failure; otherwise empty.
    reproduction: str = ""
    #: Whether the file of expected failures lists the check.
    is_expected_to_fail: bool = False

    def __str__(self) -> str:
        status = f"{self.status} as expected" if _is_excused(self) else self.status
        return f"{self.name} {status}: {self.detail} {self.remedy}".rstrip()


@attrs.frozen
class Report:
    """The outcome of every check. It is true only if it `passed`."""

    #: The backend's name.
    backend: str
    #: The result of each check, in the order in which they ran.
    results: tuple[CheckResult, ...]
    #: Sentences that say what was tested and what was not.
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the hardware was available and no check failed, except for expected failures."""
        statuses = {each.name: each.status for each in self.results if not _is_excused(each)}
        return statuses.get("availability") == "passed" and "failed" not in statuses.values()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), *self.notes])


def _is_excused(result: CheckResult) -> bool:
    return result.is_expected_to_fail and result.status == "failed"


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
