"""``torchbay run``. Its heavy imports are inside `run`, because ``--help`` loads it."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator

_USAGE = "%(prog)s NAME [options] (SCRIPT | -m MODULE) [ARGS]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = _USAGE, False  # The script's options are not ours.
    parser.add_argument("name", metavar="NAME", help="the backend's name")
    parser.add_argument(
        "--devices",
        metavar="D",
        help="a count such as 2, indices such as 0,1, or auto; one copy of the script runs on "
        "each (default: 1)",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="repeat each operator on the CPU, and list the wrong, missing and fallback ones",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="the relative error that --compare allows in float32 results (default: %(default)s)",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module's name"
    )
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, and its arguments"
    )


def run(options: argparse.Namespace) -> int:
    from torchbay.cli.run.copies import run_copies
    from torchbay.cli.run.job import Job
    from torchbay.cli.run.script import run_here

    job = Job.of(options)
    with _output_to_stderr() if options.json else contextlib.nullcontext():
        placement, device = job.place()
        if device is None:
            findings = run_copies(job, len(placement.parallel_devices))
        else:
            findings = run_here(job, placement, device)
    if options.json:
        print(json.dumps(findings.as_json(), indent=2))
    elif text := findings.text():
        print(text)
    return findings.status


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """By the file descriptor, so that it holds for libraries in C and for new processes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
