"""Joining the job that torchrun has started."""

from __future__ import annotations

import functools
import itertools
import os

import attrs
import torch
import torch.distributed as dist

from torchbay.distributed.groups import Group, join
from torchbay.errors import MisconfigurationException
from torchbay.selection.backend import Backend

_NUMBERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_runs = itertools.count()


@attrs.frozen
class Torchrun:
    rank: int
    local_rank: int
    size: int
    local_size: int

    @classmethod
    def detect(cls) -> Torchrun | None:
        if not all(name in os.environ for name in (*_NUMBERS, "MASTER_ADDR", "MASTER_PORT")):
            return None
        names = [
            *_NUMBERS,
            "LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "WORLD_SIZE",
        ]
        values = [os.environ[name] for name in names]
        job = cls(*map(int, values)) if all(map(str.isdecimal, values)) else None
        if job is None or job.rank >= job.size or job.local_rank >= job.local_size:
            shown = ", ".join(f"{name}={os.environ[name]!r}" for name in dict.fromkeys(names))
            raise MisconfigurationException(
                f"{shown}: these must be whole numbers, with each rank below its size. "
                "Start the job with torchrun, or unset them."
            )
        return job

    def require_count(self, count: int, devices: object) -> None:
        if count != self.local_size:
            raise MisconfigurationException(
                f"devices={devices!r} gives {count} device(s), but torchrun started "
                f"{self.local_size} process(es) on this machine, and each needs one. "
                "Pass devices='auto', or change --nproc-per-node."
            )

    def connect(self, backend: Backend, device: torch.device, timeout: float) -> Group:
        # The store outlives runs and restarts, so each has keys of its own.
        prefix = f"torchbay/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
        store = None if dist.is_initialized() else dist.PrefixStore(prefix, _store())
        return join(
            backend,
            device,
            store,
            rank=self.rank,
            local_rank=self.local_rank,
            size=self.size,
            timeout=timeout,
        )


@functools.cache
def _store() -> dist.Store:
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store
