"""``torchbay check``."""

import argparse
import collections
import contextlib
import json
import sys

import attrs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the backend")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="how far float32 results may be from the CPU's (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    # Imported here, because --help loads this module and must stay quick.
    from torchbay.cli.tables import print_table
    from torchbay.testing import check_accelerator

    with contextlib.redirect_stdout(sys.stderr):  # A chatty SDK must not spoil the JSON.
        report = check_accelerator(options.name, tolerance=options.tolerance)
    if options.json:
        print(json.dumps({"passed": report.passed, **attrs.asdict(report)}, indent=2))
        return 0 if report.passed else 1
    print_table(
        ["check", "result", "detail"],
        [
            [each.name, each.status, f"{each.detail} {each.remedy}".strip()]
            for each in report.results
        ],
    )
    counts = collections.Counter(each.status for each in report.results)
    verdict = "conforms" if report.passed else "fails" if counts["failed"] else "was not checked"
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"\n{report.backend} {verdict}: {tally}")
    return 0 if report.passed else 1
