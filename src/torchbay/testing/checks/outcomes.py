"""The ways in which a check can end, and what it learns on the way."""

from collections.abc import Iterable

import attrs

from torchbay.core.messages import describe_error
from torchbay.testing.comparison import Mismatch, is_absence
from torchbay.testing.report import KINDS, Cell, Kind, Status

COARSE = "If the chip rounds more coarsely by design, raise the tolerance."
REMEDIES: dict[Kind, str] = {
    "wrong": "Fix the kernel.",
    "crash": "Fix the cause of the error. The CPU accepts this call.",
    "missing": "Write the kernel, or send it to the CPU through a fallback.",
}
#: Rounding cannot explain a larger relative error.
_MOST_ROUNDING = 0.05


@attrs.frozen
class Fault:
    """Something wrong, and the operator that is to blame, if one is."""

    operator: str | None
    detail: str
    #: A Python expression of ``worker`` that shows the fault again.
    reproduction: str = ""
    kind: Kind = "wrong"
    #: Empty where the check's own remedy fits.
    remedy: str = ""
    #: What may be to blame in place of an operator. Faults that share one of these are one fault.
    causes: tuple[str, ...] = ()
    #: Whether it ended the process.
    is_fatal: bool = False

    @classmethod
    def of_mismatch(cls, mismatch: Mismatch, reproduction: str = "") -> "Fault":
        kinds: dict[str, Kind] = {"differs": "wrong", "raises": "crash", "missing": "missing"}
        kind = kinds[mismatch.kind]
        remedy = REMEDIES[kind] + f" {COARSE}" * (mismatch.error <= _MOST_ROUNDING)
        return cls(mismatch.operator, mismatch.detail, reproduction, kind, remedy)

    @classmethod
    def of_error(cls, error: BaseException, detail: str, reproduction: str = "") -> "Fault":
        cause = describe_error(error.__cause__ or error).splitlines()[0]
        kind: Kind = "missing" if is_absence(error) else "crash"
        return cls(None, detail, reproduction, kind, causes=(cause,))


@attrs.define
class Observations:
    """What one check has tried and seen, however it ends."""

    device_type: str | None = None
    operators: set[str] = attrs.Factory(set)
    calls: int = 0
    dtypes: set[str] = attrs.Factory(set)
    roundings: set[str] = attrs.Factory(set)
    #: Whether each operator ran through a fallback, where that is known.
    fallbacks: dict[str, bool] = attrs.Factory(dict)
    cells: list[Cell] = attrs.Factory(list)
    device_seconds: float | None = None
    cpu_seconds: float | None = None
    readiness: dict[str, tuple[str, ...]] = attrs.Factory(dict)
    warnings: list[str] = attrs.Factory(list)


@attrs.frozen
class Outcome:
    status: Status
    #: Of a pass or a skip. A failure has faults instead.
    detail: str = ""
    faults: tuple[Fault, ...] = ()
    seen: Observations = attrs.Factory(Observations)
    seconds: float = 0
    #: The cause may be this process's earlier runs, as where only one process can hold a card.
    needs_new_process: bool = False


class CheckFailedError(Exception):
    """The backend did something wrong. The message says what."""


class NotApplicableError(Exception):
    """The check cannot be made. The message says why."""


class FaultsError(Exception):
    """A check has traced its faults. They are kept gravest first, and one for each operator."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        first: dict[str | None, Fault] = {}
        for fault in sorted(faults, key=lambda each: KINDS.index(each.kind)):
            first.setdefault(fault.operator, fault)
        self.faults = tuple(first.values())
        super().__init__("; ".join(fault.detail for fault in self.faults))


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailedError(otherwise)
