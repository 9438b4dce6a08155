"""The caller's options: which checks to run, and which of them may fail."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeAlias

import attrs

from torchbay.accelerators.probing import is_installed
from torchbay.core.messages import describe_error, did_you_mean, short_repr
from torchbay.core.options import flag, positive_number
from torchbay.errors import MisconfigurationException
from torchbay.testing.checks import opinfo
from torchbay.testing.checks.table import CHECKS, GATES, GROUPS, check_named
from torchbay.testing.running.execution import opinfo_names

Only: TypeAlias = str | Iterable[str] | None
File: TypeAlias = str | os.PathLike[str] | None

_MOST_FILE_BYTES = 2**20
_QUICK_MODEL = "transformer"
QUICK_LEAVES_OUT = (
    "half types, all variants but plain, the times, and, unless they were named, memory, the "
    f"checks on several devices and all models but {_QUICK_MODEL}"
)


@attrs.frozen(kw_only=True)
class Options:
    #: Those asked for, with the gates that they need, in the order in which they run.
    checks: tuple[str, ...]
    #: How many there are in all.
    available: int
    expected_failures: frozenset[str]
    tolerance: float
    timeout: float
    is_quick: bool

    @classmethod
    def of(
        cls,
        tolerance: float,
        only: Only,
        timeout: float,
        expected_failures: File,
        full: bool,
        quick: bool,
    ) -> "Options":
        tolerance = positive_number("tolerance", tolerance)
        timeout = positive_number("timeout", timeout)
        if flag("quick", quick) and flag("full", full):
            raise MisconfigurationException("A run cannot be both quick and full. Choose one.")
        every = [*CHECKS, *(_opinfo_names() if flag("full", full) else ())]
        every.sort(key=lambda name: GROUPS.index(check_named(name).group))
        listed = () if expected_failures is None else _read(expected_failures, every, full)
        usual = [name for name in every if not quick or _is_quick(name)]
        return cls(
            checks=tuple(usual if only is None else _select(only, every, usual)),
            available=len(usual),
            expected_failures=frozenset(listed),
            tolerance=tolerance,
            timeout=timeout,
            is_quick=quick,
        )


def _is_quick(name: str) -> bool:
    is_slow = CHECKS[name].group in ("models", "distributed") or name == "memory"
    return name == _QUICK_MODEL or not is_slow


def _opinfo_names() -> list[str]:
    if not is_installed("expecttest"):
        raise MisconfigurationException(
            "The full run uses torch's OpInfo samples, which need expecttest. "
            "Install torchbay's 'opinfo' extra."
        )
    return opinfo_names()


def _select(only: object, every: list[str], usual: list[str]) -> list[str]:
    """A group stands for those of its checks that are `usual`."""
    given = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    names = [part.strip() for each in given for part in str(each).split(",") if part.strip()]
    if not names or not all(isinstance(each, str) for each in given):
        raise MisconfigurationException(
            f"only={short_repr(only)} names no check. Give names of checks, or of the groups "
            f"{', '.join(GROUPS)}."
        )
    for name in names:
        if name not in every and name not in GROUPS:
            hint = did_you_mean(name[:80], [*GROUPS, *every])
            if name.startswith(opinfo.PREFIX) and len(every) == len(CHECKS):
                hint = " OpInfo checks exist only in a full run."
            raise MisconfigurationException(
                f"only: {short_repr(name)} is not a check.{hint} Give names of checks, or of the "
                f"groups {', '.join(GROUPS)}."
            )
    in_groups = [name for name in usual if check_named(name).group in names]
    chosen = [check_named(name) for name in (*names, *in_groups) if name not in GROUPS]
    needed = {name for check in chosen for name in (check.name, *check.gates)} | {*GATES[:2]}
    return [name for name in every if name in needed]


def _read(path: str | os.PathLike[str], every: Collection[str], is_full: bool) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_FILE_BYTES + 1)
        if len(text) > _MOST_FILE_BYTES or "\0" in text:
            raise ValueError("it is over 1 MiB, or is not UTF-8 text")
    except (OSError, ValueError, TypeError) as error:
        raise MisconfigurationException(
            f"The expected failures cannot be read from {short_repr(path)} "
            f"({describe_error(error)}). Give a UTF-8 text file with one check on each line."
        ) from error
    names = []
    for number, line in enumerate(text.split("\n"), 1):
        if not (name := line.partition("#")[0].strip()):
            continue
        place = f"{os.fspath(path)}, line {number}: {short_repr(name)}"
        if name in GATES:
            raise MisconfigurationException(
                f"{place} cannot be an expected failure, because the other checks depend on it. "
                "Fix it first."
            )
        if name not in every and (is_full or not name.startswith(opinfo.PREFIX)):
            raise MisconfigurationException(
                f"{place} is not a check.{did_you_mean(name[:80], every)} Write one check's name "
                "on each line, and start a comment with #."
            )
        names.append(name)
    return names
