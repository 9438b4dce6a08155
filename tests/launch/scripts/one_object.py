"""Objects with several names, the process's own singletons, caches, and changed libraries."""

import calendar
import functools
import random
from os import environ
from random import random as draw

import lab_patch  # noqa: F401
import lab_shared
import numpy as np
import torch
from lab_run import train
from lab_shared import Option, schedule
from numpy.random import rand

from tests.support.training import net

lab_shared.cfg.shift = 0.25
calendar.EPOCH = 2
option, epoch = Option(), torch.zeros(1).share_memory_()
softplus = torch.nn.functional.softplus
torch.nn.functional.softplus = lambda x: softplus(x) * schedule["scale"]


@functools.cache
def triangle(n):
    return n and n + triangle(n - 1)


class Constants:
    @functools.cached_property
    def tenth(self):
        return triangle(4) / 100


class Anneal:
    def on_step_end(self, event):
        schedule["scale"] *= 0.5
        assert int(environ.get("RANK", "0")) == event.worker.rank


def step(model, batch):
    random.seed(1)
    np.random.seed(1)
    assert epoch.is_shared()
    shift = option.shift() + Option.half_shift() + draw() + rand() + Constants().tenth
    output = torch.nn.functional.softsign(model(batch[0]) + shift)
    output = torch.nn.functional.softplus(output)
    return (output * option.get() * lab_shared.scale() * calendar.EPOCH).square().mean()


model = net()
train(model, step, callbacks=[Anneal()])
answer = {**model.state_dict(), "scale": torch.tensor(schedule["scale"])}
