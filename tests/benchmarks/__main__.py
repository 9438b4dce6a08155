"""Print Markdown tables of median ratios, with their confidence intervals."""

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


#: These have the same few contenders for each measure, so each gets a column.
WIDE = {"loops", "two_processes", "fits"}


def table_of(part):
    ratios = list(importlib.import_module(f"tests.benchmarks.{part}").measure())
    cells = {}
    for each in ratios:
        cell = f"{each.median:.2f} ({each.low:.2f}-{each.high:.2f})"
        cells.setdefault((each.measure, each.baseline), {})[each.contender] = cell
    if part in WIDE:
        columns = list(dict.fromkeys(each.contender for each in ratios))
        return columns, [[*lead, *(row.get(c, "") for c in columns)] for lead, row in cells.items()]
    rows = [
        [*(("", "") if at else lead), *pair]
        for lead, row in cells.items()
        for at, pair in enumerate(row.items())
    ]
    return ["Contender", "Ratio"], rows


def print_table(columns, rows):
    header = ["Measure", "Baseline", *columns]
    lines = [f"| {' | '.join(each)} |" for each in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n", flush=True)


parser = argparse.ArgumentParser(prog="tox -e bench --", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, help="run at most this many rounds of each measure")
parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
options = parser.parse_args()

if options.rounds:
    os.environ["BENCHMARK_ROUNDS"] = str(options.rounds)
if options.here:
    print_table(*table_of(options.here))
else:
    for part in options.only:  # Each in a process of its own, because the peers keep global state.
        subprocess.run([sys.executable, "-m", __package__, "--here", part], check=True)
