"""The ``torch.distributed`` backend "simgloo": gloo on loopback, for device tensors."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from torchbay.accelerators.sim import KIND
from torchbay.sim import memory

BACKEND = "simgloo"

Tensors: TypeAlias = Sequence[Tensor]
# Any: each collective has a class of options, and torch's stubs describe only some.
Options: TypeAlias = Any


def _stage(tensors: Tensors) -> list[Tensor]:
    """Copy to the host: gloo's threads may outlive the tensors, and a view owns no memory."""
    return [memory.host_view(tensor).detach().clone() for tensor in tensors]


class _Work(dist.Work):
    """A running collective. Its results arrive only on `wait`, so a missing wait always shows."""

    def __init__(self, work: dist.Work, staged: Tensors, outputs: Tensors, divisor: int = 1):
        super().__init__()
        self._work = work
        self._outputs = outputs
        self._divisor = divisor
        self._undelivered = list(zip(outputs, staged, strict=True))

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._work.wait(timeout)
        while self._undelivered:
            output, result = self._undelivered.pop()
            if self._divisor != 1:
                result = result / self._divisor
            memory.host_view(output).detach().copy_(result)
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed() and self.wait()

    def get_future(self) -> torch.futures.Future[Tensors]:
        # Blocking here keeps Python callbacks off gloo's threads, where they race with exit.
        self.wait()
        future: torch.futures.Future[Tensors] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


# Any: torch's stubs give each collective overloads for callers, which no override can match.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """Takes CPU tensors too, since torch sends pickled objects through a Python group as such."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta):
        super().__init__(rank, size)
        gloo: Any = dist.ProcessGroupGloo  # Any: its stub has no collectives.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        self._gloo = gloo(store, rank, size, options)
        # torch keeps a group's name in its backends, so there has to be one.
        self._register_backend(memory.CPU, self.BackendType.GLOO, self._gloo)

    def getBackendName(self) -> str:  # noqa: N802 - torch's name
        return BACKEND

    def _get_backend(self, device: torch.device) -> object:
        # `init_process_group` asks for this when given a `device_id`, as Lightning does.
        return self._gloo

    def _get_sequence_number_for_group(self) -> int:
        # The Trainer asks, to learn whether a step makes collective calls.
        return int(self._gloo._get_sequence_number_for_group())

    def allreduce(self, tensors: Tensors, opts: Options = None) -> _Work:
        staged = _stage(tensors)
        opts = opts or c10d.AllreduceOptions()
        if opts.reduceOp == dist.ReduceOp.AVG:
            # Lightning averages integers too, which NCCL truncates and gloo refuses.
            return _Work(self._gloo.allreduce(staged), staged, tensors, divisor=self.size())
        return _Work(self._gloo.allreduce(staged, opts), staged, tensors)

    def broadcast(self, tensors: Tensors, opts: Options = None) -> _Work:
        staged = _stage(tensors)
        work = self._gloo.broadcast(staged, opts or c10d.BroadcastOptions())
        return _Work(work, staged, tensors)

    def allgather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Options = None) -> _Work:
        (outputs,) = lists
        staged = _stage(outputs)
        work = self._gloo.allgather([staged], _stage(tensors), opts or c10d.AllgatherOptions())
        return _Work(work, staged, outputs)

    def reduce(self, tensors: Tensors, opts: Options) -> _Work:
        staged = _stage(tensors)
        outputs = tensors if self.rank() == opts.rootRank else []
        return _Work(self._gloo.reduce(staged, opts), staged[: len(outputs)], outputs)

    def gather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Options) -> _Work:
        outputs = lists[0] if lists else []
        staged = _stage(outputs)
        work = self._gloo.gather([staged] if staged else [], _stage(tensors), opts)
        return _Work(work, staged, outputs)

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Options) -> _Work:
        staged = _stage(outputs)
        work = self._gloo.scatter(staged, [_stage(each) for each in lists], opts)
        return _Work(work, staged, outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> _Work:
        parts = output.detach().view(self.size(), *tensor.shape).unbind()
        return self.allgather([parts], [tensor], opts)

    def reduce_scatter(
        self, outputs: Tensors, lists: Sequence[Tensors], opts: Options = None
    ) -> _Work:
        (output,), (inputs,) = outputs, lists
        return self.reduce_scatter_single(output, torch.stack(_stage(inputs)), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options = None) -> _Work:
        whole, options = _stage([tensor])[0].contiguous(), c10d.AllreduceOptions()
        is_mean = opts is not None and opts.reduceOp == dist.ReduceOp.AVG
        if opts is not None and not is_mean:
            options.reduceOp = opts.reduceOp
        own = whole.view(self.size(), *output.shape)[self.rank()]
        work = self._gloo.allreduce([whole], options)
        return _Work(work, [own], [output], divisor=self.size() if is_mean else 1)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: Options,
    ) -> _Work:
        staged, (sent,) = _stage([output]), _stage([tensor])
        work = self._gloo.alltoall_base(staged[0], sent, output_sizes, input_sizes, opts)
        return _Work(work, staged, [output])

    # Their names in earlier releases of torch.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, rank: int, tag: int) -> _Work:
        return _Work(self._gloo.send(_stage(tensors), rank, tag), [], [])

    def recv(self, tensors: Tensors, rank: int, tag: int) -> _Work:
        staged = _stage(tensors)
        return _Work(self._gloo.recv(staged, rank, tag), staged, tensors)

    def barrier(self, opts: Options = None) -> object:
        return self._gloo.barrier(opts or c10d.BarrierOptions())


def register() -> None:
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[KIND])
    # DistributedDataParallel has no timer for this device, and would print a warning about it.
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]
