"""A whole `torchbay check` of the simulated device, against the time that it may take."""

from tests.benchmarks.ratios import ratios, timed
from tests.support.processes import python

BUDGET_SECONDS, ROUNDS = 90, 3


def measure():
    check = timed(python, "-m", "torchbay", "check", "sim", "--import", "tests.support.sim")
    figures = {
        "the budget": [BUDGET_SECONDS] * ROUNDS,
        "torchbay check": [check() for _ in range(ROUNDS)],
    }
    yield from ratios("Conformance kit, simulated device", figures, "s")
