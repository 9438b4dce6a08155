"""The simulated device as our tests use it. Import it in a subprocess, never in pytest's own.

It differs from `torchbay.sim` in three ways. `Module.to` replaces parameters, as it does for XLA.
Reads from the device are counted. The `traits` make it resemble real young backends.
"""

import torch

from torchbay.sim import module
from torchbay.sim.libraries import withdraw

from . import copies, imitations, wrappers
from .copies import reads

__all__ = ["reads"]


def is_available():
    """New processes import the module that defines this function, and so get the traits too."""
    return _is_available()


_is_available, module.is_available = module.is_available, is_available
withdraw(torch.ops.aten._has_compatible_shallow_copy_type.default)
copies.register()
imitations.register()
wrappers.register()
