"""A project's own module, whose values the scripts change."""

import os
import threading
import types
from os import environ

cfg = types.SimpleNamespace(lr=0.001)
SCALE = 1.0
IS_MAIN = int(os.environ.get("RANK", "0")) == 0
PROCESS = f"process {os.getpid()}"
LOCK = threading.Lock()
VARIABLES = environ


class Defaults:
    momentum = 0.0

    class Optimizer:
        decay = 0.0


Defaults.INSTANCE = Defaults()


def activation(x):
    return x


def rate(config=cfg):
    return config.lr
