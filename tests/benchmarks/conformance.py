"""`torchbay check` of the simulated device, whole and quick, against the time allowed."""

from tests.benchmarks.ratios import at_most, ratios, timed
from tests.support.processes import python

ROUNDS = at_most(3)
COMMAND = ("-m", "torchbay", "check", "sim")
#: The options of each run, and its budget in seconds.
RUNS = {"Conformance kit": ([], 90), "Quick conformance kit": (["--quick"], 15)}


def measure():
    for name, (options, budget) in RUNS.items():
        check = timed(python, *COMMAND, *options)
        figures = {
            "the budget": [budget] * ROUNDS,
            " ".join(["torchbay check", *options]): [check() for _ in range(ROUNDS)],
        }
        yield from ratios(f"{name}, simulated device", figures, "s")
