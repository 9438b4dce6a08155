"""Taking part in a job that torchrun, srun or mpirun has started."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from torchbay.core.messages import warn
from torchbay.distributed.groups import join, require_backend
from torchbay.errors import MisconfigurationException
from torchbay.launch.clusters import RANK_VARIABLES, Cluster
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.rendezvous import Rendezvous, wait_for_ranks
from torchbay.launch.termination import Terminated
from torchbay.selection.backend import Backend
from torchbay.selection.grammar import parse_request
from torchbay.selection.placement import Placement, place

R = TypeVar("R")

_CLEAN_UP_SECONDS = 10.0


def place_in(
    cluster: Cluster | None, accelerator: object, devices: object, registry: object
) -> Placement:
    """A device for each of this machine's processes, or the only one that this process sees."""
    if cluster is None or cluster.local_size is None:
        return place(accelerator, devices, registry)
    wanted = cluster.local_size
    try:
        placement = place(accelerator, devices, registry, wanted)
    except MisconfigurationException:
        if parse_request(devices).devices not in (None, wanted):
            raise
        placement = place(accelerator, "auto", registry)
        if not _sees_one_device(placement, wanted):
            raise
        return placement
    if (count := len(placement.parallel_devices)) == wanted or _sees_one_device(placement, wanted):
        if parse_request(devices).devices is None:
            _warn_of_idle_devices(cluster, placement)
        return placement
    raise MisconfigurationException(
        f"devices={devices!r} gives {count} device(s), but {cluster.launcher} started {wanted} "
        "process(es) on this machine, and each needs one. Pass devices='auto', or change "
        f"{cluster.count_option}."
    )


def _warn_of_idle_devices(cluster: Cluster, placement: Placement) -> None:
    present = Backend(placement.name, placement.accelerator).auto_count()
    # torchrun's count is always the user's own, but a scheduler's may be its default.
    if present > (used := len(placement.parallel_devices)) and cluster.launcher != "torchrun":
        warn(
            f"This machine has {present} devices, but {cluster.launcher} started {used} "
            f"process(es) here, so {present - used} stay idle. Set {cluster.count_option} to "
            f"{present}, or pass devices={used} if that is what you want."
        )


def _sees_one_device(placement: Placement, wanted: int) -> bool:
    backend = Backend(placement.name, placement.accelerator)
    if len(placement.parallel_devices) != 1 or backend.auto_count() != 1:
        return False
    try:
        backend.devices(wanted)  # The CPU counts as one device, but gives any number.
    except MisconfigurationException:
        return True
    return False


def own_device(devices: Sequence[torch.device], local_rank: int) -> torch.device:
    if len(devices) == 1:
        return devices[0]
    if local_rank >= len(devices):
        raise MisconfigurationException(
            f"This process has local rank {local_rank}, but the run has only {len(devices)} "
            "devices on this machine. Start one process for each device."
        )
    return devices[local_rank]


def run_in_cluster(config: LaunchConfig, cluster: Cluster, task: Callable[[Process], R]) -> R:
    """Run `task` here, as this process's rank of the job."""
    require_backend(config.backend, config.devices[0])
    rendezvous = wait_for_ranks(cluster, config.timeout)
    device = own_device(config.devices, rendezvous.local_rank)
    if rendezvous.local_size < len(config.devices):
        warn(
            f"This machine has {len(config.devices)} devices for the run, but the job has only "
            f"{rendezvous.local_size} process(es) here, and each uses one device. Start one "
            "process for each device."
        )
    connect = functools.partial(
        join,
        config.backend,
        device,
        rendezvous.store,
        rank=cluster.rank,
        local_rank=rendezvous.local_rank,
        size=cluster.size,
        timeout=config.timeout,
    )
    # NCCL's clean-up waits for the peers, which wait for this rank in their next collective.
    watchdog = threading.Timer(_CLEAN_UP_SECONDS, os._exit, [1])

    def on_failure(error: BaseException) -> None:
        # Now, because the launcher kills this process as soon as a peer has failed in its turn.
        if isinstance(error, Exception):
            trace = "".join(traceback.format_exception(error))
            print(f"Rank {cluster.rank} failed:\n{trace}", end="", file=sys.stderr, flush=True)
        # Every rank ends on SIGTERM, but `sys.exit(1)` may leave the peers waiting too.
        is_exit = isinstance(error, SystemExit) and error.code and not isinstance(error, Terminated)
        if isinstance(error, Exception) or is_exit:
            watchdog.start()

    added = export_variables(cluster, rendezvous)
    try:
        return task(Process(device, connect, on_failure))
    finally:
        watchdog.cancel()
        for name in added:
            os.environ.pop(name, None)


def export_variables(cluster: Cluster, rendezvous: Rendezvous) -> list[str]:
    """Add those of torchrun's variables that are absent. Vendors' code and DeepSpeed read them."""
    numbers = cluster.rank, cluster.size, rendezvous.local_rank, rendezvous.local_size
    values: dict[str, object] = dict(zip(RANK_VARIABLES, numbers, strict=True))
    with contextlib.suppress(MisconfigurationException):  # The script's own group needs none.
        values["MASTER_ADDR"], values["MASTER_PORT"] = cluster.address()
    added = {name: str(value) for name, value in values.items() if not os.environ.get(name)}
    os.environ.update(added)
    return list(added)
