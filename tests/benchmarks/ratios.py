"""Taking turns, so that a machine's drift falls on every contender alike."""

import gc
import math
import os
import random
import statistics
import time

import attrs


@attrs.frozen
class Ratio:
    measure: str
    contender: str
    median: float
    #: The median's 95% confidence interval. Below 6 rounds, the lowest and the highest ratio.
    low: float
    high: float
    #: The baseline's own median, with its unit.
    baseline: str


def at_most(rounds):
    """The rounds to run. The limit is in the environment, so that it reaches every process."""
    return min(rounds, int(os.environ.get("BENCHMARK_ROUNDS", rounds)))


def interleaved(contenders, rounds):
    """Each contender's figure in each round. A first round warms up, and each is shuffled."""
    names, figures = list(contenders), {name: [] for name in contenders}
    shuffler = random.Random(0)
    for turn in range(at_most(rounds) + 1):
        for name in shuffler.sample(names, len(names)):
            gc.collect()
            figures[name].append(contenders[name]())
        if turn == 0:
            gc.freeze()  # Or a collection that scans all the peers' modules lands on one contender.
    return {name: each[1:] for name, each in figures.items()}


def ratios(measure, figures, unit, scale=1.0):
    """Every contender over the first, round by round."""
    (base_name, base), *others = figures.items()
    baseline = f"{base_name}: {statistics.median(base) * scale:.0f} {unit}"
    for name, theirs in others:
        per_round = [ours / plain for ours, plain in zip(theirs, base, strict=True)]
        yield Ratio(measure, name, statistics.median(per_round), *interval(per_round), baseline)


def interval(values):
    """From order statistics, because timings have no tidy distribution."""
    ordered, count, left_out = sorted(values), len(values), 0
    while sum(math.comb(count, k) for k in range(left_out + 2)) <= 0.025 * 2**count:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def timed(function, *arguments):
    def seconds():
        started = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - started

    return seconds
