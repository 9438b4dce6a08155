"""A simulated accelerator: importing this package adds the devices sim:0 and sim:1 to torch.

The device computes with the CPU's kernels, so its results can be compared exactly, yet it is as
strict as a GPU about where tensors live. torch cannot unload it.
"""

import torch

from torchbay.accelerators.sim import KIND, why_it_cannot_load

if _reason := why_it_cannot_load():
    raise ImportError(f"The simulated device cannot be loaded: {_reason}.", name=__name__)


def _add_to_torch() -> None:
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from torchbay.sim import (
        autocast,
        backward,
        kernels,
        module,
        pinning,
        presence,
        recurrent,
        storage,
    )

    presence.register()  # First, while torch still knows the accelerator that it was built for.
    _setup_privateuseone_for_python_backend(KIND, module, device_guard=backward.Guard())
    for part in (kernels, recurrent, autocast, backward, pinning, storage):
        part.register()
    if torch.distributed.is_available():
        from torchbay.sim import collectives

        collectives.register()


_add_to_torch()
