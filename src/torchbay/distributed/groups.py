"""The workers of one run, and how they talk."""

import contextlib
import datetime
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol, TypeAlias

import attrs
import torch
import torch.distributed as dist

from torchbay.distributed.broadcast import broadcast_from_main
from torchbay.selection.backend import Backend

Reduction: TypeAlias = Literal["sum", "min", "max"]

_HOST_BACKEND = "gloo"
_PARTING_SECONDS = 2.0


class Group(Protocol):
    """How the processes of a run reach each other."""

    @property
    def rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def backend(self) -> str | None: ...

    def barrier(self) -> None: ...

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> torch.Tensor:
        """Combine the ranks' tensors. This may overwrite `tensor`."""

    def gather(self, packed: bytes) -> list[bytes]: ...

    def broadcast(self, packed: bytes, source: int) -> bytes: ...

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite each device tensor with rank 0's."""

    def close(self) -> None: ...


class SingleProcessGroup:
    rank = local_rank = 0
    size = 1
    backend = None

    def barrier(self) -> None:
        """There is nobody to wait for."""

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> torch.Tensor:
        return tensor

    def gather(self, packed: bytes) -> list[bytes]:
        return [packed]

    def broadcast(self, packed: bytes, source: int) -> bytes:
        return packed

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """They are rank 0's already."""

    def close(self) -> None:
        """There is nothing to close."""


@attrs.frozen
class TorchGroup:
    """torch.distributed's default group for device tensors, and gloo for all else."""

    rank: int
    local_rank: int
    size: int
    backend: str
    _host: dist.ProcessGroup | None
    #: ``None`` if the default group is the user's own.
    _store: dist.Store | None

    def barrier(self) -> None:
        dist.barrier(self._host)

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> torch.Tensor:
        group = self._host if tensor.is_cpu else None
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group)
        return tensor

    def gather(self, packed: bytes) -> list[bytes]:
        gathered = [b""] * self.size
        dist.all_gather_object(gathered, packed, self._host)
        return gathered

    def broadcast(self, packed: bytes, source: int) -> bytes:
        box = [packed]
        dist.broadcast_object_list(box, source, self._host)
        return box[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        broadcast_from_main(tensors)

    def close(self) -> None:
        if self._store is not None:
            self._wait_briefly(self._store)
            dist.destroy_process_group()
        elif self._host is not None:
            dist.destroy_process_group(self._host)

    def _wait_briefly(self, store: dist.Store) -> None:
        """Closing can cut off data still on its way to a peer.

        Not a barrier: that would pair up with a collective which a peer makes by mistake.
        """
        deadline = time.monotonic() + _PARTING_SECONDS
        with contextlib.suppress(dist.DistError):  # The store's host has left, so all is over.
            store.add("parted", 1)
            while store.add("parted", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.002)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """In torch 2.9 and 2.10, gloo announces each group on standard output, amid the results."""
    if sys.__stdout__ is None or sys.__stderr__ is None:
        yield
        return
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


@_stdout_to_stderr()
def new_group(timeout: float, *, on_host: bool = False) -> dist.ProcessGroup:
    """A further group of all ranks, whose messages never pair up with those of another."""
    backend = _HOST_BACKEND if on_host else None
    limit = datetime.timedelta(seconds=timeout)
    group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=limit)
    return group


@_stdout_to_stderr()
def join(
    backend: Backend,
    device: torch.device,
    store: dist.Store | None,
    *,
    rank: int,
    local_rank: int,
    size: int,
    timeout: float,
) -> TorchGroup:
    """Make the default group over `store`, or without one use the group that exists."""
    limit = datetime.timedelta(seconds=timeout)
    if store is not None:
        # Processes start at different speeds, and `timeout` is meant for collectives.
        store.set(f"arrived/{rank}", "")
        patience = max(limit, datetime.timedelta(minutes=30))
        store.wait([f"arrived/{each}" for each in range(size)], patience)
        hook = backend.hooks.distributed_backend
        chosen = hook() if hook else dist.get_default_backend_for_device(device)
        dist.init_process_group(chosen, store=store, rank=rank, world_size=size, timeout=limit)
    name = str(dist.get_backend())
    needs_host = store is None or name != _HOST_BACKEND
    host = new_group(timeout, on_host=True) if needs_host else None
    return TorchGroup(rank, local_rank, size, name, host, store)
