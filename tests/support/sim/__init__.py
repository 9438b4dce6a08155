"""The simulated device as our tests use it. Import it in a subprocess, never in pytest's own.

Unlike `torchbay.sim`, it plays a vendor's young device. torchbay has no backend for it, so "auto"
picks it. It reports no memory figures, and `Module.to` replaces parameters, as it does for XLA.
Reads from it are counted, and the `traits` imitate more of real backends.
"""

import torch

from torchbay import registry
from torchbay.accelerators.table import BUILT_IN
from torchbay.sim import module
from torchbay.sim.libraries import withdraw

from . import copies, imitations, wrappers
from .copies import reads

__all__ = ["reads"]


def is_available():
    """New processes import the module that defines this function, and so get the traits too."""
    return _is_available()


del BUILT_IN["sim"]
registry.remove("sim")
_is_available, module.is_available = module.is_available, is_available
withdraw(torch.ops.aten._has_compatible_shallow_copy_type.default)
copies.register()
imitations.register()
wrappers.register()
