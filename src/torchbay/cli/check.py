"""``torchbay check``. Its heavy imports are inside functions, because ``--help`` loads it."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from torchbay import accelerators
from torchbay.core.messages import describe_error
from torchbay.errors import MisconfigurationException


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
    parser.add_argument(
        "--quick", action="store_true", help="run only plain float32 samples and one model"
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write the report as one web page"
    )
    parser.add_argument("--full", action="store_true", help="also run torch's OpInfo samples")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="the relative error allowed in float32 results (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    from torchbay.testing.report import label
    from torchbay.testing.report.page import page
    from torchbay.testing.running.options import Options
    from torchbay.testing.running.session import Session
    from torchbay.testing.running.target import Target

    chosen = Options.of(
        tolerance=options.tolerance,
        only=options.only,
        timeout=options.timeout,
        expected_failures=options.expected_failures,
        full=options.full,
        quick=options.quick,
    )
    if options.html:
        _require_writable(options.html)
    width = max(map(len, chosen.checks))
    with contextlib.redirect_stdout(sys.stderr):  # A chatty SDK must not spoil the report.
        target = Target.of(options.backend, accelerators.registry, options.modules)
        session = Session(attrs.evolve(target, name=options.name), chosen)
        with _progress(chosen.checks) as show:
            for result in session:
                show(f"{result.name:{width}}  {label(result)}", result.status == "failed")
    report = session.report()
    as_json = {"passed": report.passed, **attrs.asdict(report)}
    try:
        if options.html:
            options.html.write_text(page(report), "utf-8", errors="backslashreplace")
    finally:
        print(json.dumps(as_json, indent=2) if options.json else report)
    return 0 if report.passed else 1


def _require_writable(path: Path) -> None:
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise MisconfigurationException(
            f"--html {str(path)!r} cannot be written ({describe_error(error)}). Give a file in a "
            "folder that exists."
        ) from error


@contextlib.contextmanager
def _progress(checks: Sequence[str]) -> Iterator[Callable[[str, bool], None]]:
    """Gives a function for each check's row. A terminal gets a bar, and only the failures' rows."""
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

    def show(row: str, has_failed: bool) -> None:
        bar.advance(task)
        if has_failed or bar.disable:
            console.out(row, highlight=False)

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
