"""``torchbay check``. Its heavy imports are inside functions, because ``--help`` loads it."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

import attrs

from torchbay import accelerators

if TYPE_CHECKING:
    from torchbay.testing import CheckResult, Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the backend's name")
    parser.add_argument(
        "--only",
        action="append",
        metavar="NAME,...",
        help="run only these checks or groups; the groups are contract, runtime, operators, "
        "models and distributed",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=180,
        metavar="SECONDS",
        help="the time limit of each check (default: %(default)s)",
    )
    parser.add_argument(
        "--expected-failures",
        metavar="FILE",
        help="a file of checks that may fail, with one name on each line and # for comments",
    )
    parser.add_argument("--full", action="store_true", help="also run torch's OpInfo samples")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="the relative error allowed in float32 results (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    from torchbay.testing.running.options import Options
    from torchbay.testing.running.session import Session
    from torchbay.testing.running.target import Target

    chosen = Options.of(
        tolerance=options.tolerance,
        only=options.only,
        timeout=options.timeout,
        expected_failures=options.expected_failures,
        full=options.full,
    )
    rows, width = sys.stderr if options.json else sys.stdout, max(map(len, chosen.checks))
    with contextlib.redirect_stdout(sys.stderr):  # A chatty SDK must not spoil the report.
        target = Target.of(options.backend, accelerators.registry, options.modules)
        session = Session(attrs.evolve(target, name=options.name), chosen)
        with _progress(chosen.checks, rows) as show:
            for result in session:
                show(f"{result.name:{width}}  {_status(result):8}  {_first_line(result)}")
    report = session.report()
    if options.json:
        print(json.dumps({"passed": report.passed, **attrs.asdict(report)}, indent=2))
    else:
        _print_summary(report)
    return 0 if report.passed else 1


@contextlib.contextmanager
def _progress(checks: Sequence[str], rows: TextIO) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints a check's row, above a bar if there is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(file=sys.stderr)
    bar = Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=len(checks))

    def show(row: str) -> None:
        bar.advance(task)
        if rows.isatty() and sys.stderr.isatty():
            console.out(row, highlight=False)
        else:
            print(row, file=rows, flush=True)

    with contextlib.nullcontext() if bar.disable else bar:
        yield show


def _status(result: CheckResult) -> str:
    return "expected" if result.status == "failed" and result.is_expected_to_fail else result.status


def _first_line(result: CheckResult) -> str:
    """Only a traceback has more, and the summary shows that."""
    return result.detail.partition("\n")[0]


def _print_summary(report: Report) -> None:
    for result in report.results:
        if _status(result) == "failed":
            print(f"\n{result.name} failed: {result.detail} {result.remedy}")
            print(textwrap.indent(result.reproduction, "    "))
    counts = collections.Counter(map(_status, report.results))
    verdict = "conforms" if report.passed else "fails" if counts["failed"] else "was not checked"
    labels = {
        "passed": "passed",
        "failed": "failed",
        "expected": "failed as expected",
        "skipped": "skipped",
    }
    tally = ", ".join(f"{counts[key]} {label}" for key, label in labels.items() if counts[key])
    print(f"\n{report.backend} {verdict}: {tally}", *report.notes, sep="\n")
