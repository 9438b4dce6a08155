"""Print a Markdown table of median ratios, with their confidence intervals."""

import argparse
import importlib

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

parser = argparse.ArgumentParser(prog="tox -e bench --", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
options = parser.parse_args()

print("| Measure | Baseline | Contender | Ratio | 95% interval |\n|---|---|---|---|---|")
for part in options.only:
    rows, shown = list(importlib.import_module(f"tests.benchmarks.{part}").measure()), None
    for row in rows:
        lead = " | " if row.measure == shown else f"{row.measure} | {row.baseline}"
        figures = f"{row.median:.2f} | {row.low:.2f} to {row.high:.2f}"
        print(f"| {lead} | {row.contender} | {figures} |", flush=True)
        shown = row.measure
