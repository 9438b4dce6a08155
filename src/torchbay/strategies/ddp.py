"""A whole model on each device, with gradients averaged during the backward pass.

This is not torch's DistributedDataParallel. That wraps the model, needs streams that young devices
lack, and regroups gradients after its first step, so that a resumed run rounds differently.
"""

import contextlib
from collections.abc import Iterator

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchbay.distributed.broadcast import broadcast_from_main, buckets, flatten, unflatten
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    StrategyContext,
    StrategyRuntime,
)
from torchbay.strategies.single import SingleRuntime


@attrs.frozen
class DDP:
    """A whole model on each device, with gradients averaged during the backward pass."""

    def start(self, context: StrategyContext) -> StrategyRuntime:
        ranks = context.collectives.world_size
        return SingleRuntime() if ranks == 1 else _Runtime(ranks)


class _Runtime:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._replicas: dict[nn.Module, AveragedReplica] = {}

    def prepare(self, model: nn.Module) -> None:
        self._replicas[model] = AveragedReplica(model, self._ranks)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        return self._replicas[model].no_sync()

    def backward(self, backward: BackwardPass) -> None:
        torch.autograd.backward(backward.loss)
        for replica in self._replicas.values():
            replica.after_backward()

    def before_step(self, step: OptimizerStep) -> None:
        for replica in self._replicas.values():
            replica.before_step(step.optimizer)

    def after_step(self, step: OptimizerStep) -> None:
        for replica in self._replicas.values():
            replica.after_step()

    def close(self) -> None:
        for replica in self._replicas.values():
            replica.release()


class AveragedReplica:
    def __init__(self, model: nn.Module, ranks: int) -> None:
        self._model, self._ranks = model, ranks
        self._has_buffers = any(True for _ in model.buffers())
        self._hooks = contextlib.ExitStack()
        self._should_sync = True
        #: Whether some gradient has changed since the last average.
        self._is_due = False
        self._watch()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._should_sync = self._should_sync, False
        try:
            yield
        finally:
            self._should_sync = before

    def after_backward(self) -> None:
        if self._should_sync:
            self._finish()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._finish()

    def after_step(self) -> None:
        if self._has_buffers:
            broadcast_from_main(list(self._model.buffers()))

    def release(self) -> None:
        self._hooks.close()

    def _watch(self) -> None:
        self._hooks.close()
        # Last layers first, which is about the order in which their gradients arrive.
        parameters = list(self._model.parameters())[::-1]
        self._frozen = [each for each in parameters if not each.requires_grad]
        trained = [each for each in parameters if each.requires_grad]
        self._buckets = [_Bucket(each) for each in buckets(trained)]
        self._bucket_of = {id(each): bucket for bucket in self._buckets for each in bucket.members}
        self._sent = 0
        for each in (member for bucket in self._buckets for member in bucket.members):
            hook = each.register_post_accumulate_grad_hook(self._arrive)  # type: ignore[no-untyped-call]
            self._hooks.enter_context(hook)

    def _arrive(self, parameter: Tensor) -> None:
        self._is_due = True
        if not self._should_sync:
            return
        self._bucket_of[id(parameter)].arrive(parameter)
        # In a fixed order, so that all ranks send the same bucket at the same turn.
        while self._sent < len(self._buckets) and self._buckets[self._sent].is_full:
            self._buckets[self._sent].send(self._ranks)
            self._sent += 1
        if self._sent == len(self._buckets):
            self._finish()

    def _finish(self) -> None:
        if self._is_due:
            for bucket in self._buckets:
                bucket.send(self._ranks)
            for bucket in self._buckets:
                bucket.receive()
            self._is_due, self._sent = False, 0
        if any(each.requires_grad for each in self._frozen):  # A layer has been thawed.
            self._watch()
            self._is_due = True
            self._finish()


class _Bucket:
    """Gradients that travel in one message, followed by a mark for each that exists."""

    def __init__(self, members: list[Tensor]) -> None:
        self.members = members
        self._all_present = members[0].new_ones(len(members))
        self._shapes = [*members, self._all_present]
        self._arrived: set[int] = set()
        self._message: tuple[Tensor, dist.Work] | None = None

    @property
    def is_full(self) -> bool:
        return len(self._arrived) == len(self.members)

    def arrive(self, parameter: Tensor) -> None:
        self._arrived.add(id(parameter))
        if self._message is not None:  # A gradient has grown since, so the message is stale.
            self._message[1].wait()
            self._message = None

    def send(self, ranks: int) -> None:
        if self._message is not None:
            return
        gradients = [each.grad for each in self.members]
        parts = [each for each in gradients if each is not None and not each.is_sparse]
        if len(parts) == len(gradients):
            parts.append(self._all_present)
        else:
            parts = [
                torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                for each in self.members
            ]
            parts.append(self._all_present.new_tensor([each is not None for each in gradients]))
        flat = flatten(parts).detach().div_(ranks)
        self._message = flat, dist.all_reduce(flat, async_op=True)

    def receive(self) -> None:
        assert self._message is not None
        flat, work = self._message
        *means, marks = unflatten(flat, self._shapes)  # Views, so made while the message travels.
        work.wait()
        # A parameter that no rank used keeps no gradient, as on one device. Only this reads back.
        is_used = marks.tolist() if any(each.grad is None for each in self.members) else None
        for at, (each, mean) in enumerate(zip(self.members, means, strict=True)):
            if is_used is None or is_used[at]:
                each.grad = mean if each.is_contiguous() else torch.empty_like(each).copy_(mean)
        self._message = None
        self._arrived.clear()
