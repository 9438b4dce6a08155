"""One process for each device, joined by torch.distributed."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import torch
import torch.distributed as dist

from torchbay.distributed.groups import join, require_backend
from torchbay.launch.child import WorkerArgs
from torchbay.launch.clusters import LOCAL_WORKER
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.joining import run_in_cluster
from torchbay.launch.processes import Report, run_processes
from torchbay.launch.threads import threads_per_worker

R = TypeVar("R")

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """Run `task` once for each device: here, in the job that exists, or in new processes."""
    devices = config.devices
    if (config.cluster.size if config.cluster else len(devices)) == 1:
        return [task(Process(devices[0]))]
    if config.cluster:
        return [run_in_cluster(config, config.cluster, task)]
    require_backend(config.backend, devices[0])
    run = functools.partial(_run_rank, config, task, TorchSettings.current())
    return run_processes(
        config, run, [_environment(rank, len(devices)) for rank in range(len(devices))]
    )


@attrs.frozen
class TorchSettings:
    """The global settings that change results, which a new interpreter would not have."""

    dtype: torch.dtype
    is_deterministic: bool
    only_warns: bool
    matmul_precision: str

    @classmethod
    def current(cls) -> TorchSettings:
        return cls(
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.get_float32_matmul_precision(),
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.dtype)
        if self.is_deterministic:  # The call imports the compiler, which takes seconds.
            torch.use_deterministic_algorithms(True, warn_only=self.only_warns)
        if self.matmul_precision != torch.get_float32_matmul_precision():
            torch.set_float32_matmul_precision(self.matmul_precision)


def _run_rank(
    config: LaunchConfig,
    task: Callable[[Process], R],
    settings: TorchSettings,
    args: WorkerArgs,
    report: Report,
) -> R:
    settings.apply()
    devices = config.devices
    connect = functools.partial(
        join,
        config.backend,
        devices[args.rank],
        # A file needs no port, and torch's TCP store would listen on every interface.
        dist.FileStore(str(Path(args.folder, "store")), -1),
        rank=args.rank,
        local_rank=args.rank,
        size=len(devices),
        timeout=config.timeout,
    )
    return task(Process(devices[args.rank], connect, report))


def _environment(rank: int, size: int) -> dict[str, str]:
    return {
        LOCAL_WORKER: "1",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads_per_worker(size)),
    }
