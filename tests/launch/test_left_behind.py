import calendar
import sys
import types

import pytest
import torch

from torchbay.launch.left_behind import default_device, warn_of_modes
from torchbay.launch.patches import Patches

CELL = """
import calendar, torch
import torch.nn.functional as F

def mine(*args): pass

if False:
    F.silu = F.gelu
    calendar.Calendar.itermonthdays = calendar.EPOCH = torch.backends.cudnn.benchmark = 1
"""


class Logging(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_modes_are_named():
    with torch.device("meta"):
        warn_of_modes()
        assert default_device() == "meta"
    with Logging(), pytest.warns(UserWarning, match="the active Logging.*torchrun"):
        warn_of_modes()


def test_a_librarys_plain_values_cross_and_other_patches_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    exec(CELL, vars(script))
    script._ih = ["not python!", CELL]
    monkeypatch.setattr(sys, "excepthook", script.mine)
    monkeypatch.setattr(calendar, "EPOCH", calendar.EPOCH)
    with monkeypatch.context() as patch:
        patch.setattr(calendar, "EPOCH", 7)
        patch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
        patch.setattr(torch.nn.functional, "relu", script.mine)
        patch.setattr(torch.nn.Linear, "forward", test_modes_are_named)
        patch.setattr(torch.nn, "Tanh", Logging)
        patches = Patches.current([__name__])
        patches.apply()  # Where they exist already, nothing is said.
    with pytest.warns(UserWarning, match="torchrun") as heard:
        patches.apply()
    said = str(heard[0].message)
    assert said.count("the script's patch of") == 4
    assert all(name in said for name in ("functional.relu", "silu", "Linear.forward", "nn.Tanh"))
    assert (calendar.EPOCH, patches.modules) == (7, [__name__])
