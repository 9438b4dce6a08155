"""What the kit has found, and its text, which is a plan of the work that is left."""

import collections
import textwrap
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias, get_args

import attrs

Status: TypeAlias = Literal["passed", "failed", "skipped"]
Kind: TypeAlias = Literal["wrong", "crash", "missing", "edge"]

#: The gravest first.
KINDS: tuple[Kind, ...] = get_args(Kind)
HEADINGS: dict[Kind, str] = {
    "wrong": "Wrong results on ordinary input",
    "crash": "Errors, crashes and hangs",
    "missing": "Missing",
    "edge": "Only on empty, extreme or oddly strided input",
}


@attrs.frozen
class Cell:
    """An operator's samples of one type and variant."""

    dtype: str
    variant: str
    passed: bool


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
    #: Of a failure. ``edge`` means that only empty, extreme or oddly strided inputs fail.
    kind: Literal["wrong", "crash", "missing", "edge"] | None = None
    #: The checks of the ``models`` group that this failure keeps from passing.
    blocks: tuple[str, ...] = ()
    #: How long the check took.
    seconds: float = 0.0
    #: Whether the operator ran through a catch-all fallback, or ``None`` if that is not known.
    fallback: bool | None = None
    #: The time of one call of the operator on a large input.
    device_seconds: float | None = None
    #: The time of the same call on the CPU.
    cpu_seconds: float | None = None
    #: For each ``dtype`` and ``variant`` of an operator's samples, whether they ``passed``.
    cells: tuple[Cell, ...] = ()

    def __str__(self) -> str:
        status = "failed as expected" if label(self) == "expected" else self.status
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
    #: What the device's torch module lacks for Transformers, torchtitan and ``fsdp``.
    readiness: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, hash=False)
    #: What a quick run has left out; otherwise empty.
    left_out: str = ""

    @property
    def passed(self) -> bool:
        """Whether the hardware was available and no check failed, except for expected failures."""
        labels = {each.name: label(each) for each in self.results}
        return labels.get("availability") == "passed" and "failed" not in labels.values()

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        sections = [
            [verdict(self), *operator_summary(self), *self.notes],
            *([f"{heading}:", *map(_entry, failures)] for heading, failures in work_plan(self)),
            list(readiness(self)),
            list(_rows(self)),
            [verdict(self)],  # Again, because a terminal shows the end.
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def label(result: CheckResult) -> str:
    """Its status, or ``expected`` for a failure that is excused."""
    return "expected" if result.is_expected_to_fail and result.status == "failed" else result.status


def verdict(report: Report) -> str:
    counts = collections.Counter(map(label, report.results))
    word = "conforms" if report.passed else "fails" if counts["failed"] else "was not checked"
    names = {each: each for each in ("passed", "failed", "expected", "skipped")}
    names["expected"] = "failed as expected"
    tally = ", ".join(f"{counts[key]} {name}" for key, name in names.items() if counts[key])
    limits = f". This quick run left out {report.left_out}." if report.left_out else ""
    return f"{report.backend} {word}: {tally}{limits}"


def operator_summary(report: Report) -> Iterator[str]:
    results = [each for each in report.results if each.group == "operators"]
    passed = collections.Counter(each.fallback for each in results if each.status == "passed")
    kinds = collections.Counter(each.kind for each in results if each.status == "failed")
    if not (passed or kinds):
        return
    wrong = kinds.total() - kinds["missing"]
    parts = [
        f"{passed[False]} the device's own",
        f"{passed[True]} through a fallback",
        f"{kinds['missing']} missing",
        f"{wrong} wrong" + f" ({kinds['edge']} only on unusual input)" * bool(kinds["edge"]),
    ]
    if passed[None]:
        parts.append(f"{passed[None]} right by an unknown route")
    if skipped := len(results) - passed.total() - kinds.total():
        parts.append(f"{skipped} not judged")
    yield f"Operators: {', '.join(parts)}."
    if passed[True]:
        yield (
            "A fallback usually runs the CPU's kernel, so an operator that passes through one "
            "says nothing about the chip."
        )


def work_plan(report: Report) -> Iterator[tuple[str, list[CheckResult]]]:
    """The failures under a heading for each kind. Those that block most models come first."""
    ranked = sorted(report.results, key=lambda each: -len(each.blocks))
    for kind, heading in HEADINGS.items():
        if failures := [each for each in ranked if each.kind == kind and label(each) == "failed"]:
            yield heading, failures
    if excused := [each for each in ranked if label(each) == "expected"]:
        yield "Expected failures", excused


def readiness(report: Report) -> Iterator[str]:
    for user, lacks in report.readiness.items():
        state = f"not ready for {user}: it lacks {', '.join(lacks)}" if lacks else None
        yield f"The device's module is {state or f'ready for {user}'}."


def times(result: CheckResult) -> str:
    if result.device_seconds is None or result.cpu_seconds is None:
        return ""
    return f"{result.device_seconds * 1e3:.3f} ms, CPU {result.cpu_seconds * 1e3:.3f} ms"


def _entry(result: CheckResult) -> str:
    blocks = [f"It blocks {', '.join(result.blocks)}."] if result.blocks else []
    program = [textwrap.indent(result.reproduction, "    ")] * (label(result) == "failed")
    return "\n".join(["", str(result), *blocks, *program])


def _rows(report: Report) -> Iterator[str]:
    width = max((len(each.name) for each in report.results), default=0)
    for each in report.results:
        # A failure's detail is in the plan.
        said = str(each.kind) if each.status == "failed" else each.detail.partition("\n")[0]
        parts = [said, "through a fallback" * bool(each.fallback), times(each)]
        yield f"{each.name:{width}}  {label(each):8}  {'; '.join(filter(None, parts))}"
