"""What the kit finds."""

from typing import Literal

import attrs


@attrs.frozen
class CheckResult:
    """The outcome of one check."""

    #: The check.
    name: str
    #: How it went.
    status: Literal["passed", "failed", "skipped"]
    #: What was seen, what went wrong, or why it was skipped.
    detail: str
    #: What to do about a failure; otherwise empty.
    remedy: str = ""
    #: ``contract``, ``runtime``, ``operators``, ``models`` or ``distributed``.
    group: str = ""
    #: A Python program that shows a failure again; otherwise empty.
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
    #: In the order in which they ran.
    results: tuple[CheckResult, ...]
    #: Sentences on what was covered, and on what the verdict does not say.
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the hardware was there and no check failed, but for those expected to."""
        statuses = {each.name: each.status for each in self.results if not _is_excused(each)}
        return statuses.get("availability") == "passed" and "failed" not in statuses.values()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), *self.notes])


def _is_excused(result: CheckResult) -> bool:
    return result.is_expected_to_fail and result.status == "failed"
