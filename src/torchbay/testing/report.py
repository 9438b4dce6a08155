"""What the kit finds."""

from typing import Literal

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
