"""The distributed backend ``host``: each collective goes through copies on the CPU, and gloo.

It needs nothing of a device but copies. The copies back are made by the thread that waits,
because a young device may work on no other.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Any, throughout: torch's options of each collective, and gloo's methods, have no public types.


class _Staged(dist.Work):
    """A collective on the CPU, whose results reach the device when somebody waits."""

    def __init__(self, work: Any, outputs: Sequence[Tensor], results: Callable[[], Any]) -> None:
        super().__init__()
        self._work, self._outputs, self._results = work, list(outputs), results

    def wait(self, timeout: datetime.timedelta = datetime.timedelta(0)) -> bool:
        if self._work is not None:
            self._work.wait(timeout)
            self._work = None
            for output, result in zip(self._outputs, self._results(), strict=True):
                output.detach().copy_(result.reshape(output.shape))
        return True

    def is_completed(self) -> bool:
        return self._work is None or (self._work.is_completed() and self.wait())

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        self.wait()
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(self._outputs)
        return done


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True).contiguous() for each in tensors]


def _blanks(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in tensors]


class HostGroup(dist.ProcessGroup):
    """torch calls these methods by their names."""

    def __init__(self, store: dist.Store, rank: int, size: int, limit: datetime.timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]  # the form to subclass
        self._gloo: Any = self.connect(store, rank, size, limit)
        self._name = ""

    @staticmethod
    def connect(store: dist.Store, rank: int, size: int, limit: datetime.timedelta) -> object:
        return dist.ProcessGroupGloo(store, rank, size, limit)

    def getBackendName(self) -> str:  # noqa: N802
        return "host"

    # A group in C++ keeps its name in a backend, which this one does not register.
    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def _get_backend(self, device: torch.device) -> Any:
        return self._gloo  # For `init_process_group(device_id=...)`.

    def _get_sequence_number_for_group(self) -> Any:
        return self._gloo._get_sequence_number_for_group()  # noqa: SLF001 - how torch counts calls

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        return self._gloo.barrier()

    def allreduce(self, tensors: Any, opts: Any = None, *_: Any) -> Any:
        (tensor,) = tensors
        return self._reduce(tensor, opts, tensors, lambda whole: [whole])

    def reduce(self, tensors: Any, opts: Any, *_: Any) -> Any:  # type: ignore[override]
        (tensor,) = tensors
        own = tensors if self.rank() == opts.rootRank else []
        return self._reduce(tensor, opts, own, lambda whole: [whole] * len(own))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        (parts,) = inputs
        sizes = [each.numel() for each in parts]
        joined = torch.cat([each.flatten() for each in _copies(parts)])
        return self._reduce(joined, opts, outputs, lambda whole: [whole.split(sizes)[self.rank()]])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        def own(whole: Tensor) -> list[Tensor]:
            return [whole.view(self.size(), output.numel())[self.rank()]]

        return self._reduce(tensor, opts, [output], own)

    def broadcast(self, tensors: Any, opts: Any, *_: Any) -> Any:  # type: ignore[override]
        is_source = self.rank() == opts.rootRank
        staged = _copies(tensors) if is_source else _blanks(tensors)
        return _Staged(self._gloo.broadcast(staged, opts), tensors, lambda: staged)

    def allgather(self, outputs: Any, tensors: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        (parts,) = outputs
        staged = _blanks(parts)
        return _Staged(self._gloo.allgather([staged], _copies(tensors)), parts, lambda: staged)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        staged = _blanks([tensor] * self.size())
        work = self._gloo.allgather([staged], _copies([tensor]))
        return _Staged(work, [output], lambda: [torch.stack(staged)])

    def gather(self, outputs: Any, tensors: Any, opts: Any, *_: Any) -> Any:  # type: ignore[override]
        parts = [part for each in outputs for part in each]
        staged = _blanks(parts)
        work = self._gloo.gather([staged] if staged else [], _copies(tensors), opts)
        return _Staged(work, parts, lambda: staged)

    def scatter(self, outputs: Any, inputs: Any, opts: Any, *_: Any) -> Any:  # type: ignore[override]
        staged = _blanks(outputs)
        work = self._gloo.scatter(staged, [*map(_copies, inputs)], opts)
        return _Staged(work, outputs, lambda: staged)

    def all_to_all_single(self, output: Tensor, tensor: Tensor, *sizes_and_opts: Any) -> Any:
        staged = _blanks([output])
        work = self._gloo.alltoall_base(*staged, *_copies([tensor]), *sizes_and_opts)
        return _Staged(work, [output], lambda: staged)

    def send(self, tensors: Any, rank: int, tag: int) -> Any:
        return self._gloo.send(_copies(tensors), rank, tag)

    def recv(self, tensors: Any, rank: int, tag: int) -> Any:
        staged = _blanks(tensors)
        return _Staged(self._gloo.recv(staged, rank, tag), tensors, lambda: staged)

    # DTensor's collectives, which come as lists.
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _in_turn(self.all_gather_single, outputs, inputs, opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _in_turn(self.reduce_scatter_single, outputs, inputs, opts)

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    def _reduce(
        self, tensor: Tensor, opts: Any, outputs: list[Tensor], pick: Callable[[Any], list[Tensor]]
    ) -> _Staged:
        """Every reduction is one all-reduce, of which each rank picks its part."""
        (whole,), op = _copies([tensor]), getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        is_mean = op == dist.ReduceOp.AVG
        work = self._gloo.allreduce([whole], dist.ReduceOp.SUM if is_mean else op)
        return _Staged(work, outputs, lambda: pick(whole / self.size() if is_mean else whole))


def _in_turn(collective: Callable[..., Any], outputs: Any, inputs: Any, opts: Any) -> Any:
    works = [collective(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
    for work in works:
        work.wait()
    return works[-1]


def register() -> None:
    # Not for the device's kind, or torch would keep this as its default beside a vendor's own.
    dist.Backend.register_backend("host", HostGroup, devices=["cpu"])
