"""One process for each device, joined by torch.distributed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import torch
import torch.distributed as dist

from torchbay.distributed.groups import Group, join, require_backend, stop_waiting
from torchbay.distributed.routes import LOOPBACK_INTERFACE
from torchbay.launch.child import Child
from torchbay.launch.clusters import LOCAL_WORKER
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.joining import run_in_cluster
from torchbay.launch.processes import run_processes
from torchbay.launch.termination import Terminated
from torchbay.launch.threads import threads_per_worker

R = TypeVar("R")


def launch(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """Run `task` once for each device: here, in the job that exists, or in new processes."""
    devices = config.devices
    if (config.cluster.size if config.cluster else len(devices)) == 1:
        return [task(Process(devices[0]))]
    if config.cluster:
        return [run_in_cluster(config, config.cluster, task)]
    require_backend(config.backend, devices[0])
    run = functools.partial(_run_rank, config, task)
    size = len(devices)
    return run_processes(config, run, [_environment(rank, size) for rank in range(size)])


def process_of(child: Child, device: torch.device, connect: Callable[[], Group]) -> Process:
    """A worker that torchbay has started, whose device tensors move once its device is set up."""

    def move_and_connect() -> Group:
        child.move_tensors_to(device)
        return connect()

    return Process(device, move_and_connect, child.report)


def _run_rank(config: LaunchConfig, task: Callable[[Process], R], child: Child) -> R:
    devices = config.devices
    # A file needs no port, and torch's TCP store would listen on every interface.
    store = dist.FileStore(str(Path(child.folder, "store")), -1)
    connect = functools.partial(
        join,
        config.backend,
        devices[child.rank],
        store,
        rank=child.rank,
        local_rank=child.rank,
        size=len(devices),
        timeout=config.timeout,
    )

    def on_failure(error: BaseException) -> None:
        child.report(error)
        # Waiting for a peer that is dead or stuck would use up the time left for the teardown.
        if not (isinstance(error, Terminated) and error.was_deferred):
            stop_waiting(store, len(devices))

    process = process_of(child, devices[child.rank], connect)
    return task(attrs.evolve(process, on_failure=on_failure))


def _environment(rank: int, size: int) -> dict[str, str]:
    threads = min(threads_per_worker(size), torch.get_num_threads())
    seed = os.environ.get("PYTHONHASHSEED", "")
    return {
        LOCAL_WORKER: "1",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        # Or each rank would have its own order for a set of strings, and its own `hash(word)`.
        "PYTHONHASHSEED": seed if seed.isdecimal() else str(hash(__name__) % 2**32),
    }
