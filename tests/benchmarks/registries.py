"""Looking up a name, and whether the cost of a call grows with the registry."""

import functools
import timeit

import catalogue
from class_registry import ClassRegistry
from lightning.fabric.accelerators.registry import _AcceleratorRegistry

from tests.benchmarks.ratios import interleaved, ratios, timed
from tests.support.backends import Host
from torchbay import REQUIRED, Accelerator, Registry, registry

CALLS = 50_000
ROUNDS = 21
EXTRA = [f"extra{number}" for number in range(200)]


class Sota(Host):
    def __init__(self, a):
        self.a = a


def lookups():
    ours, lightnings, classes = registry.copy(), _AcceleratorRegistry(), ClassRegistry()
    functions = catalogue.create("benchmark")
    ours.register("sota", Sota, a=1)
    lightnings.register("sota", Sota, a=1)
    classes.register("sota")(Sota)
    functions.register("sota", func=Sota)
    calls = {
        "Lightning": lambda: lightnings.get("sota"),
        "torchbay": lambda: ours.get("sota"),
        "class-registry": lambda: classes.get("sota", a=1),
        "catalogue": lambda: functions.get("sota")(a=1),
    }
    return {
        name: functools.partial(timeit.timeit, each, number=CALLS) for name, each in calls.items()
    }


def overrides():
    """With a late init param. Of these, only torchbay checks the keyword before the call."""
    ours, classes = Registry(Accelerator), ClassRegistry()
    functions = catalogue.create("benchmark", "overrides")
    ours.register("sota", Sota, a=REQUIRED)
    classes.register("sota")(Sota)
    functions.register("sota", func=Sota)
    calls = {
        "class-registry": lambda: classes.get("sota", a=2),
        "torchbay": lambda: ours.create("sota", a=2),
        "catalogue": lambda: functions.get("sota")(a=2),
    }
    return {
        name: functools.partial(timeit.timeit, each, number=CALLS) for name, each in calls.items()
    }


def churn(size):
    names = Registry(Accelerator)
    for number in range(size):
        names.register(f"name{number}", Sota, a=1)

    def register_get_remove():
        for name in EXTRA:
            names.register(name, Sota, a=1)
            names.get(name)
            names.remove(name)

    return timed(register_get_remove)


def measure():
    yield from ratios("registry.get", interleaved(lookups(), ROUNDS), "ns", 1e9 / CALLS)
    yield from ratios("registry.create", interleaved(overrides(), ROUNDS), "ns", 1e9 / CALLS)
    sizes = {"1,000 names": churn(1_000), "torchbay, 10,000 names": churn(10_000)}
    figures = interleaved(sizes, ROUNDS)
    yield from ratios("Register, get and remove", figures, "µs", 1e6 / len(EXTRA))
