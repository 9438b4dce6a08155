"""Whole runs that take turns every few steps.

A shared machine's speed drifts by a tenth in the time that a run takes. So the contenders run as
coroutines, and each is charged the time of its own turns.
"""

import functools
import gc
import itertools
import time

import greenlet

from tests.benchmarks import problem
from tests.benchmarks.ratios import at_most


def take_turns(runs, steps_in_a_turn, shuffler):
    """Each run's seconds. A run is a function of the step function that it is to train with."""

    def yielding(counter, model, batch):
        if next(counter) % steps_in_a_turn == 0:
            greenlet.getcurrent().parent.switch()
        return problem.step(model, batch)

    running = {
        name: greenlet.greenlet(
            functools.partial(run, functools.partial(yielding, itertools.count()))
        )
        for name, run in runs.items()
    }
    seconds = dict.fromkeys(runs, 0.0)
    while names := [name for name, each in running.items() if not each.dead]:
        for name in shuffler.sample(names, len(names)):
            started = time.perf_counter()
            running[name].switch()
            seconds[name] += time.perf_counter() - started
    return seconds


def in_rounds(one_round, rounds):
    """Each contender's seconds in each round, after a round to warm up."""
    names = one_round()
    gc.freeze()  # As in `interleaved`.
    found = [one_round() for _ in range(at_most(rounds))]
    return {name: [each[name] for each in found] for name in names}
