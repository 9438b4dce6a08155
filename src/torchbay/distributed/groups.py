"""The workers of one run, and how they talk."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import itertools
import os
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Protocol, TypeAlias

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from torchbay.distributed.routes import INTERFACE
from torchbay.errors import MisconfigurationException
from torchbay.selection.backend import Backend, Hooks

Reduction: TypeAlias = Literal["sum", "min", "max"]

#: The distributed backend that stages collectives through gloo, for a device that has none.
HOST = "host"

_GLOO = "gloo"
_PARTING_SECONDS = 2.0
_ARRIVAL_SECONDS = 1800.0
_SHORT_BYTES = 126
#: Whether a rank's bytes fit, and those bytes with their length.
_SHORT_MESSAGE = struct.Struct(f"?{_SHORT_BYTES + 1}p")
_BUCKET_BYTES = 25 * 2**20
# From here on, copying a tensor into a bucket and back costs more than a message.
_OWN_MESSAGE_BYTES = 2**20
# What every process group carries. Other types travel as bytes.
_COMMON_TYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}

#: What `new_group` has made. Like torch's default group, they belong to the process.
_further_groups: list[dist.ProcessGroup] = []
#: The name of code that this rank runs while the others do not.
_alone: contextvars.ContextVar[str] = contextvars.ContextVar("alone", default="")


class Group(Protocol):
    """How the processes of a run reach each other."""

    @property
    def rank(self) -> int:
        """This process's place among all, from 0."""

    @property
    def local_rank(self) -> int:
        """This process's place on its machine."""

    @property
    def size(self) -> int:
        """The number of processes on all machines."""

    @property
    def backend(self) -> str | None:
        """The name of what carries device tensors, or ``None`` for a lone process."""

    def barrier(self) -> None:
        """Wait until every rank is here."""

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> torch.Tensor:
        """Combine the ranks' tensors. This may overwrite `tensor`."""

    def gather(self, packed: bytes) -> list[bytes]:
        """Every rank's bytes, by rank."""

    def broadcast(self, packed: bytes, source: int) -> bytes:
        """The bytes that rank `source` gave."""

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite each device tensor with rank 0's."""

    def close(self) -> None:
        """Leave the group. This also runs after a failure, so it makes no collective call."""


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
    _host_group: dist.ProcessGroup
    _store: dist.Store
    #: False if the default group is the user's own, and outlives the run.
    _owns_default: bool
    #: How many of the further groups are older than this run.
    _older_groups: int

    @property
    def _host(self) -> dist.ProcessGroup:
        require_every_rank()
        return self._host_group

    def barrier(self) -> None:
        dist.barrier(self._host)

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> torch.Tensor:
        host = self._host
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), host if tensor.is_cpu else None)
        return tensor

    def gather(self, packed: bytes) -> list[bytes]:
        # Most messages are a few numbers. torch would send their size in a message first.
        fits = len(packed) <= _SHORT_BYTES
        own = bytearray(_SHORT_MESSAGE.pack(fits, packed if fits else b""))
        rows = torch.empty(self.size, len(own), dtype=torch.uint8, device="cpu")
        dist.all_gather(list(rows), torch.frombuffer(own, dtype=torch.uint8), self._host)
        all_fit, gathered = zip(*_SHORT_MESSAGE.iter_unpack(rows.numpy().tobytes()), strict=True)
        if all(all_fit):
            return list(gathered)
        whole = [b""] * self.size
        dist.all_gather_object(whole, packed, self._host)
        return whole

    def broadcast(self, packed: bytes, source: int) -> bytes:
        box = [packed]
        dist.broadcast_object_list(box, source, self._host)
        return box[0]

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        broadcast_from_main(tensors)

    def close(self) -> None:
        own = _further_groups[self._older_groups :]
        del _further_groups[self._older_groups :]
        self._wait_briefly(self._store)
        if self._owns_default:
            dist.destroy_process_group()
        elif dist.is_initialized():
            for group in reversed(own):
                dist.destroy_process_group(group)

    def _wait_briefly(self, store: dist.Store) -> None:
        """Closing can cut off data still on its way to a peer.

        Not a barrier: that would pair up with a collective which a peer makes by mistake.
        """
        deadline = time.monotonic() + _PARTING_SECONDS
        with contextlib.suppress(RuntimeError):  # The store has gone, so all is over.
            store.add("parted", 1)
            while store.add("parted", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.002)


def stop_waiting(store: dist.Store, size: int) -> None:
    """Let every rank close its group at once, without waiting for the others."""
    with contextlib.suppress(RuntimeError):  # The store has gone, and nobody waits on it.
        store.add("parted", size)


def abort_groups() -> None:
    """From another thread: end the collectives that wait on a device for a peer that has gone."""
    for group in filter(None, [*_further_groups, dist.group.WORLD]):
        with contextlib.suppress(RuntimeError):  # This backend cannot, or the group is closed.
            group.abort()


@contextlib.contextmanager
def running_alone(name: str) -> Iterator[None]:
    """Inside, a collective call is refused, as it would pair up with some other of the peers'."""
    token = _alone.set(name)
    try:
        yield
    finally:
        _alone.reset(token)


def require_every_rank() -> None:
    if name := _alone.get():
        raise MisconfigurationException(
            f"{name} runs on rank 0 alone, but made a collective call, which every rank must make. "
            "Move that call into a callback that runs on every rank."
        )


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


@contextlib.contextmanager
def _naming_the_interface() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise MisconfigurationException(
            f"gloo cannot connect the ranks ({error}). If no rank has failed, set {INTERFACE} on "
            f"each machine to the interface that reaches the others. It is now "
            f"{os.environ.get(INTERFACE) or 'unset'}."
        ) from error


def require_backend(backend: Backend, device: torch.device) -> None:
    """Refuse a build of torch that cannot connect devices."""
    if not dist.is_available():
        raise MisconfigurationException(
            f"torch {torch.__version__} is built without torch.distributed, which several "
            "devices need. Pass devices=1, or install another build."
        )


def default_backend(kind: str) -> str:
    """The distributed backend of a device whose own backend names none."""
    try:
        name = dist.get_default_backend_for_device(kind)
    except ValueError:
        return HOST
    if name == "nccl" and not dist.is_nccl_available():  # As on Windows.
        return _GLOO
    return HOST if name == "fake" else name  # torch's group for tests, which sends nothing.


def distributed_backend(hooks: Hooks, device: torch.device) -> str:
    """The name for ``init_process_group``, which torch knows by then."""
    hook = hooks.distributed_backend
    if (name := hook() if hook else default_backend(device.type)) == HOST:
        from torchbay.distributed import host  # torch may be built without torch.distributed.

        host.register()
    return name


@_stdout_to_stderr()
def new_group(timeout: float, *, on_host: bool = False) -> dist.ProcessGroup:
    """A further group of all ranks, whose messages never pair up with those of another."""
    backend = _GLOO if on_host else None
    limit = datetime.timedelta(seconds=timeout)
    with _naming_the_interface():
        group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=limit)
    _further_groups.append(group)
    return group


@_stdout_to_stderr()
def join(
    backend: Backend,
    device: torch.device,
    store: dist.Store,
    *,
    rank: int,
    local_rank: int,
    size: int,
    timeout: float,
    host_tensors: bool = False,
) -> TorchGroup:
    """Make the default group over `store`, which is new to all ranks, or use the one that exists.

    With `host_tensors`, a new default group also takes tensors on the host.
    """
    limit = datetime.timedelta(seconds=timeout)
    # Processes start at different speeds, and `timeout` is meant for collectives.
    store.set(f"arrived/{rank}", "")
    deadline = time.monotonic() + max(timeout, _ARRIVAL_SECONDS)
    # Not the store's own wait, which no signal ends.
    missing = list(range(size))
    while missing := [*itertools.dropwhile(lambda at: store.check([f"arrived/{at}"]), missing)]:
        if time.monotonic() > deadline:
            raise MisconfigurationException(
                f"Rank {missing[0]} never joined the run. Every rank must start the same runs."
            )
        time.sleep(0.005)
    if is_new := not dist.is_initialized():
        chosen = distributed_backend(backend.hooks, device)
        if host_tensors and device.type != "cpu" and ":" not in chosen and chosen != HOST:
            chosen = f"cpu:{_GLOO},{device.type}:{chosen}"
        excepthook = sys.excepthook
        with _naming_the_interface():
            dist.init_process_group(chosen, store=store, rank=rank, world_size=size, timeout=limit)
        if getattr(excepthook, "__module__", None) == dist.init_process_group.__module__:
            sys.excepthook = excepthook  # torch would put one more "[rank0]:" before each line.
    name, older = str(dist.get_backend()), len(_further_groups)
    # Even beside gloo, which aborts the process if a message meets one of another size.
    host = new_group(timeout, on_host=True)
    return TorchGroup(rank, local_rank, size, name, host, store, is_new, older)


def is_dense(tensor: Tensor) -> bool:
    """Whether each element has memory of its own, which a sparse or an expanded tensor lacks."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


@torch.no_grad()
def broadcast_from_main(tensors: Sequence[Tensor]) -> None:
    """Overwrite dense tensors, which have the same shapes on every rank, with rank 0's."""
    for bucket in buckets_of(tensors):
        # Through `data`, here and below, or a backward pass still to come would refuse to run.
        first = bucket[0].data
        is_in_place = len(bucket) == 1 and _is_plain_memory(first)
        flat = first.view(-1) if is_in_place else torch.cat([each.reshape(-1) for each in bucket])
        dist.broadcast(flat if flat.dtype in _COMMON_TYPES else flat.view(torch.uint8), 0)
        if dist.get_rank() and not is_in_place:
            parts = flat.split([each.numel() for each in bucket])  # type: ignore[no-untyped-call]
            for tensor, part in zip(bucket, parts, strict=True):
                tensor.data.copy_(part.view(tensor.shape))


def _is_plain_memory(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    # One element is contiguous whatever its stride, but cannot always be viewed as bytes.
    return type(tensor) is Tensor and tensor.is_contiguous() and tensor.numel() > 1 and not is_lazy


def buckets_of(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups of one type, each large enough to be worth one message."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in filter(torch.numel, tensors):
        if tensor.nbytes >= _OWN_MESSAGE_BYTES:
            yield [tensor]
            continue
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())
