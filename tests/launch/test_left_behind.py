import sys
import types

import pytest
import torch

from torchbay.launch.left_behind import default_device, warn_of_left_behind


class Logging(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_patches_and_modes_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    exec("def mine(*args): pass", vars(script))
    monkeypatch.setattr(sys, "excepthook", script.mine)
    with torch.device("meta"):
        warn_of_left_behind()
        assert default_device() == "meta"
    monkeypatch.setattr(torch.nn.functional, "relu", script.mine)
    monkeypatch.setattr(torch.nn.Linear, "forward", script.mine)
    with Logging(), pytest.warns(UserWarning, match="the active Logging.*torchrun") as heard:
        warn_of_left_behind()
    assert "torch.nn.functional.relu" in str(heard[0].message)
    assert "linear.Linear.forward" in str(heard[0].message)
