"""Print a Markdown table of median ratios, with their confidence intervals."""

import argparse
import importlib
import os
import subprocess
import sys

PARTS = [
    "loops",
    "two_processes",
    "fits",
    "starting",
    "registries",
    "memory",
    "sharding",
    "conformance",
]


def print_rows(part):
    rows, shown = list(importlib.import_module(f"tests.benchmarks.{part}").measure()), None
    for row in rows:
        lead = " | " if row.measure == shown else f"{row.measure} | {row.baseline}"
        figures = f"{row.median:.2f} | {row.low:.2f} to {row.high:.2f}"
        print(f"| {lead} | {row.contender} | {figures} |", flush=True)
        shown = row.measure


parser = argparse.ArgumentParser(prog="tox -e bench --", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, help="run at most this many rounds of each measure")
parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
options = parser.parse_args()

if options.rounds:
    os.environ["BENCHMARK_ROUNDS"] = str(options.rounds)
if options.here:
    print_rows(options.here)
else:
    print("| Measure | Baseline | Contender | Ratio | 95% interval |", "|---" * 5 + "|", sep="\n")
    sys.stdout.flush()
    for part in options.only:  # Each in a process of its own, because the peers keep global state.
        subprocess.run([sys.executable, "-m", __package__, "--here", part], check=True)
