"""The ``torch.distributed`` backend "simgloo": the ``host`` backend as a vendor's own.

So torch takes it as the device's default, and ``ddp`` uses torch's reducer on it, as on a GPU.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchbay.accelerators.sim import KIND
from torchbay.distributed.host import HostGroup

BACKEND = "simgloo"


class ProcessGroup(HostGroup):
    def getBackendName(self) -> str:  # noqa: N802 - torch's name
        return BACKEND

    @staticmethod
    def connect(store: dist.Store, rank: int, size: int, limit: timedelta) -> object:
        """On loopback, also in a group that a script makes for itself."""
        gloo: Any = dist.ProcessGroupGloo  # Any: its stub lacks the options.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = limit
        return gloo(store, rank, size, options)


def register() -> None:
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[KIND])
    # DistributedDataParallel has no timer for this device, and would print a warning about it.
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]
