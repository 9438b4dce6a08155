"""What a launcher is given, and what it gives each process."""

from collections.abc import Callable, Sequence

import attrs
import torch

from torchbay.distributed.groups import Group, SingleProcessGroup
from torchbay.launch.clusters import Cluster
from torchbay.selection.backend import Backend


@attrs.frozen(kw_only=True)
class LaunchConfig:
    """The processes that a run needs."""

    #: This machine's devices.
    devices: Sequence[torch.device]
    #: How many seconds a collective may wait.
    timeout: float
    #: The backend, with its name and hooks.
    backend: Backend
    #: The job of torchrun, srun or mpirun that this process belongs to already, if any. It has
    #: this process's ``rank`` and the job's ``size``.
    cluster: Cluster | None
    #: How many seconds the workers get to exit after SIGTERM.
    grace_seconds: float = 2.0


@attrs.frozen
class Process:
    """One process of a run, as its launcher has arranged it."""

    #: The device that it uses.
    device: torch.device
    #: Connects to the other processes. It is called after the backend has set the device up.
    connect: Callable[[], Group] = SingleProcessGroup
    #: Is called with an error before any clean-up, and so before another rank can notice it.
    on_failure: Callable[[BaseException], None] | None = None
