import calendar
import functools
import sys
import types

import pytest
import torch

from torchbay import MisconfigurationException
from torchbay.launch import pickling
from torchbay.launch.patches import Patches

CELL = """
import calendar, threading, torch
import torch.nn.functional as F

def mine(*args):
    from calendar import Calendar as Base
    setattr(Base, "extra", 1)

dropout, locked = F.dropout, lambda lock=threading.Lock(): lock

def halved(x): return dropout(x, 0.0) / 2

if False:
    F.silu = F.gelu
    calendar.Calendar.itermonthdays = calendar.EPOCH = torch.backends.cudnn.benchmark = 1
"""


class Logging(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_modes_are_named():
    with torch.device("meta"):
        patches, _ = Patches.find([])
    patches.require_rest()
    assert patches.default_device == "meta"
    with Logging():
        patches, _ = Patches.find([])
        patches.require_rest()  # As where an import enters it again.
    with pytest.raises(MisconfigurationException, match=r"the active Logging.*torchrun"):
        patches.require_rest()


def test_plain_values_and_the_scripts_code_cross_and_other_patches_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    exec(CELL, vars(script))
    script._ih = ["not python!", CELL]
    monkeypatch.setattr(sys, "excepthook", script.mine)
    monkeypatch.setattr(calendar, "EPOCH", calendar.EPOCH)
    with monkeypatch.context() as patch:
        patch.setattr(calendar, "EPOCH", 7)
        patch.setattr(calendar.Calendar, "extra", 3, raising=False)
        patch.setattr(torch.nn.functional, "silu", torch.nn.functional.gelu)
        patch.setattr(torch.nn.functional, "relu", script.locked)
        patch.setattr(torch.nn.functional, "dropout", script.halved)
        patch.setattr(
            torch.nn.functional, "elu", functools.wraps(torch.nn.functional.elu)(script.mine)
        )
        patch.setattr(torch.nn.Linear, "forward", test_modes_are_named)
        patch.setattr(torch.nn, "Tanh", Logging)
        patches, values = Patches.find([__name__])
        patches.require_rest()  # Where they exist already, nothing is said.
        payload = pickling.pack("It", values)
        with pytest.raises(MisconfigurationException, match=r"dropout, and a rank needs the orig"):
            pickling.load(payload)
    for name in ("dropout", "elu"):
        monkeypatch.setattr(torch.nn.functional, name, getattr(torch.nn.functional, name))
    monkeypatch.setattr(calendar.Calendar, "extra", 0, raising=False)
    patches.apply(pickling.load(payload)[0], None)
    assert torch.nn.functional.dropout(torch.tensor(4.0)) == 2
    assert torch.nn.functional.dropout.__globals__["dropout"] is script.dropout
    with pytest.raises(MisconfigurationException, match="torchrun") as caught:
        patches.require_rest()
    said = str(caught.value)
    assert said.count("the script's patch of") == 5
    assert all(name in said for name in (".relu", ".elu", ".silu", "Linear.forward", "nn.Tanh"))
    assert (calendar.EPOCH, calendar.Calendar.extra, patches.modules) == (7, 3, [__name__])
