"""A simulated accelerator: importing this package adds the devices sim:0 and sim:1 to torch.

The device computes with the CPU's kernels, so its results can be compared exactly, yet it is as
strict as a GPU about where tensors live. It takes the process's only PrivateUse1 slot for good:
import it in a subprocess, never in pytest's own.

It has no streams, pinned memory (so no non-blocking copy to the host) or `torch.Generator`.
`tensor.to("sim")` means sim:0 whatever the current device, because torch fills in that
index without asking the device module.

`traits` has switches that make it resemble real young backends.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import autocast, collectives, kernels, module, recurrent, storage, wrappers
from .kernels import reads
from .traits import ACTIVE

__all__ = ["reads"]

_setup_privateuseone_for_python_backend(module.KIND, backend_module=module)
kernels.register()
recurrent.register()
autocast.register()
storage.register()
wrappers.register()
if "no_process_group" not in ACTIVE:
    collectives.register()
if "allocator_stats" in ACTIVE:  # These are how torch.accelerator asks a C++ allocator.
    torch._C._accelerator_isAllocatorInitialized = lambda: True
    torch._C._accelerator_getDeviceStats = lambda index: {
        "allocated_bytes": {"all": {"current": 1024, "peak": 2048}},
        "reserved_bytes": {"all": {"current": 4096, "peak": 4096}},
    }

# torch's own asks for a C++ allocator, which a backend written in Python cannot have.
torch.accelerator.empty_cache = module.empty_cache

# Autograd sees only one device in a Python backend, so it has no worker thread for sim:1.
# The switch is per thread: any other thread that calls backward must set it too.
torch.autograd.set_multithreading_enabled(False)
