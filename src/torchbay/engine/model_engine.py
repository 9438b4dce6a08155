"""`ModelEngine`: an `Engine` that works on the caller's own model, wherever the workers are."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch
from torch import nn

from torchbay.accelerators.hooks import Hooks
from torchbay.checkpoint.states import Stateful
from torchbay.engine import lifecycle
from torchbay.engine.engine import Engine
from torchbay.engine.models import borrowed
from torchbay.engine.worker import Worker
from torchbay.launch.joining import own_device
from torchbay.launch.termination import DeferredTermination
from torchbay.strategies.protocols import SupportsSharding

R = TypeVar("R")


@attrs.frozen
class ModelRun:
    """What the job of `ModelEngine.run` is given."""

    worker: Worker
    #: The caller's model, or this worker's copy of it. It is not prepared yet.
    model: nn.Module
    #: For the job to enter, if it was started with ``defers_sigterm``.
    termination: DeferredTermination


@attrs.frozen
class _Outcome(Generic[R]):
    result: R
    #: By position in ``changes``. Any: a state holds whatever its owner put there.
    states: dict[int, Any]


class ModelEngine(Engine):
    """The properties describe this process outside a run."""

    @property
    def hooks(self) -> Hooks:
        return self._plan.backend.hooks

    @property
    def rank(self) -> int:
        return self._plan.cluster.rank if self._plan.cluster else 0

    @property
    def local_rank(self) -> int:
        return (self._plan.cluster.local_rank or 0) if self._plan.cluster else 0

    @property
    def world_size(self) -> int:
        return self._plan.world_size

    @property
    def device(self) -> torch.device:
        return own_device(self._plan.devices, self.local_rank)

    def run(
        self,
        model: nn.Module,
        job: Callable[[ModelRun], R],
        *,
        changes: Sequence[object] = (),
        defers_sigterm: bool = False,
    ) -> R:
        """Run `job` in each worker, and return the first one's result.

        The model stays on its device and in its modes. What the job did to the objects in
        `changes`, such as the model and the callbacks, comes back to the caller's.
        """
        plan, caller = self._plan, os.getpid()
        if defers_sigterm:  # The job then has a step to finish and a file to write.
            plan = attrs.evolve(plan, grace_seconds=plan.timeout)
        strategy: object = plan.strategy
        is_sharded = isinstance(strategy, SupportsSharding) and strategy.shards_model(plan.target)

        def in_worker(worker: Worker) -> _Outcome[R] | None:
            is_caller = os.getpid() == caller
            if is_caller and not is_sharded:
                with borrowed(model):
                    return _Outcome(job(ModelRun(worker, model, DeferredTermination())), {})
            own = copy.deepcopy(model) if is_caller else model
            result = job(ModelRun(worker, own, DeferredTermination()))
            states = {
                at: worker.state_dict(own) if each is model else each.state_dict()
                for at, each in enumerate(changes)
                if isinstance(each, Stateful)
            }
            return _Outcome(result, states) if is_caller or worker.local_rank == 0 else None

        outcome = next(filter(None, lifecycle.run(plan, in_worker)))
        for at, each in enumerate(changes):
            if at in outcome.states and isinstance(each, Stateful):
                each.load_state_dict(outcome.states[at])
        return outcome.result
