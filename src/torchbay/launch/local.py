"""One process for each device, joined by torch.distributed."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import attrs
import torch
import torch.distributed as dist

from torchbay.distributed.groups import join
from torchbay.engine.lifecycle import run_worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.child import WorkerArgs
from torchbay.launch.processes import Report, run_processes
from torchbay.launch.threads import threads_per_worker

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan
    from torchbay.engine.worker import Worker

R = TypeVar("R")

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_ranks(plan: Plan, job: Callable[[Worker], R]) -> list[R]:
    devices = plan.devices
    _require_backend(plan, devices[0])
    if plan.torchrun:
        device = devices[plan.torchrun.local_rank]
        connect = functools.partial(plan.torchrun.connect, plan.backend, device, plan.timeout)
        return [run_worker(plan, job, device, connect)]
    task = functools.partial(_run_rank, plan, job, TorchSettings.current())
    return run_processes(
        plan, task, [_environment(rank, len(devices)) for rank in range(len(devices))]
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
    plan: Plan,
    job: Callable[[Worker], R],
    settings: TorchSettings,
    args: WorkerArgs,
    report: Report,
) -> R:
    settings.apply()
    devices = plan.devices
    connect = functools.partial(
        join,
        plan.backend,
        devices[args.rank],
        # A file needs no port, and torch's TCP store would listen on every interface.
        dist.FileStore(str(Path(args.folder, "store")), -1),
        rank=args.rank,
        local_rank=args.rank,
        size=len(devices),
        timeout=plan.timeout,
    )
    return run_worker(plan, job, devices[args.rank], connect, on_failure=report)


def _environment(rank: int, size: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads_per_worker(size)),
    }


def _require_backend(plan: Plan, device: torch.device) -> None:
    if plan.backend.hooks.distributed_backend is None:
        try:
            dist.get_default_backend_for_device(device)
        except ValueError as error:
            raise MisconfigurationException(
                f"The backend {plan.backend.name!r} cannot run on several devices: torch knows no "
                f"way to connect {device.type} devices. Define distributed_backend(), or pass "
                "devices=1."
            ) from error
