import calendar
import sys
import types

import pytest
import torch

from torchbay import MisconfigurationException
from torchbay.launch.patches import Patches

CELL = """
import calendar, torch
import torch.nn.functional as F

def mine(*args):
    from calendar import Calendar as Base
    setattr(Base, "extra", 1)

if False:
    F.silu = F.gelu
    calendar.Calendar.itermonthdays = calendar.EPOCH = torch.backends.cudnn.benchmark = 1
"""


class Logging(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_modes_are_named():
    with torch.device("meta"):
        patches = Patches.current([])
    patches.require_rest()
    assert patches.default_device == "meta"
    with Logging():
        patches = Patches.current([])
        patches.require_rest()  # As where an import enters it again.
    with pytest.raises(MisconfigurationException, match=r"the active Logging.*torchrun"):
        patches.require_rest()


def test_a_librarys_plain_values_cross_and_other_patches_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    exec(CELL, vars(script))
    script._ih = ["not python!", CELL]
    monkeypatch.setattr(sys, "excepthook", script.mine)
    monkeypatch.setattr(calendar, "EPOCH", calendar.EPOCH)
    with monkeypatch.context() as patch:
        patch.setattr(calendar, "EPOCH", 7)
        patch.setattr(calendar.Calendar, "extra", 3, raising=False)
        patch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
        patch.setattr(torch.nn.functional, "relu", script.mine)
        patch.setattr(torch.nn.Linear, "forward", test_modes_are_named)
        patch.setattr(torch.nn, "Tanh", Logging)
        patches = Patches.current([__name__])
        patches.require_rest()  # Where they exist already, nothing is said.
    monkeypatch.setattr(calendar.Calendar, "extra", 0, raising=False)
    patches.apply(None)
    with pytest.raises(MisconfigurationException, match="torchrun") as caught:
        patches.require_rest()
    said = str(caught.value)
    assert said.count("the script's patch of") == 4
    assert all(name in said for name in ("functional.relu", "silu", "Linear.forward", "nn.Tanh"))
    assert (calendar.EPOCH, calendar.Calendar.extra, patches.modules) == (7, 3, [__name__])
