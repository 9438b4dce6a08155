"""Objects that both a script and this module hold."""

import functools
import types

MISSING = object()
schedule = {"scale": 1.0}
cfg = types.SimpleNamespace(shift=0.0)


class Option:
    def __init__(self, value=MISSING):
        self.value = value

    def get(self):
        return 0.5 if self.value is MISSING else self.value

    def shift(self, config=cfg):
        return config.shift

    @classmethod
    def half_shift(cls, *, config=cfg):
        return config.shift / 2


def passing(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@passing
def scale(given=MISSING):
    return schedule["scale"] if given is MISSING else given
