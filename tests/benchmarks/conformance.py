"""`torchbay check` of the simulated device, whole and quick."""

from tests.benchmarks.ratios import at_most, ratios, timed
from tests.support.processes import python

COMMAND = ("-m", "torchbay", "check", "sim")


def measure():
    runs = {"whole": timed(python, *COMMAND), "--quick": timed(python, *COMMAND, "--quick")}
    figures = {name: [run() for _ in range(at_most(2))] for name, run in runs.items()}
    yield from ratios("torchbay check sim", figures, "s")
