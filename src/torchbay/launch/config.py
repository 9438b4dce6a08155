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
    #: The seconds that a collective may wait.
    timeout: float
    #: The backend, with its name and hooks.
    backend: Backend
    #: The job of torchrun, srun or mpirun that this process belongs to already, if any. It has
    #: this process's ``rank`` and the job's ``size``.
    cluster: Cluster | None
    #: How long workers get to end after SIGTERM.
    grace_seconds: float = 2.0


@attrs.frozen
class Process:
    """One process of a run, as its launcher has arranged it."""

    #: The device that it uses.
    device: torch.device
    #: Joins the other processes. It is called once the backend has set the device up.
    connect: Callable[[], Group] = SingleProcessGroup
    #: Hears of an error before any clean-up, and so before a peer can notice it.
    on_failure: Callable[[BaseException], None] | None = None
