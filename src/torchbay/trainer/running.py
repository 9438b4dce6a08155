"""`ModelEngine`: an `Engine` that works on the caller's own model, wherever the workers are."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch
from torch import nn

from torchbay.checkpoint.states import Stateful
from torchbay.core.messages import first_names, warn
from torchbay.engine.engine import Engine, run
from torchbay.engine.worker import Worker
from torchbay.launch.changes import Changes, Watch
from torchbay.launch.joining import own_device
from torchbay.launch.termination import DeferredTermination
from torchbay.selection.backend import Hooks
from torchbay.trainer.model_state import ModelState, borrowed, plain_attributes

R = TypeVar("R")


@attrs.frozen
class ModelRun:
    """What the job of `ModelEngine.run` is given."""

    worker: Worker
    #: The caller's model, or this worker's copy of it. It is not prepared yet.
    model: nn.Module
    #: For the job to enter, if it was started with ``defers_sigterm``.
    termination: DeferredTermination
    #: Whether every forward pass makes collectives, so that no rank may skip one.
    is_sharded: bool


@attrs.frozen
class _Outcome(Generic[R]):
    result: R
    rank: int = 0
    model: ModelState | None = None
    #: By position in ``changes``. Any: a state holds whatever its owner put there.
    states: dict[int, Any] = attrs.field(factory=dict)
    changes: Changes | None = None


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
        steps: Sequence[object] = (),
        defers_sigterm: bool = False,
    ) -> R:
        """Run `job` in each worker, and return the result of the lowest rank here.

        The model stays on its device and in its modes. What the job did to the objects in
        `changes`, such as the model and the callbacks, comes back to the caller's. What
        only the functions in `steps` changed does not, and a warning names it.
        """
        plan, caller = self._plan, os.getpid()
        if defers_sigterm:  # The job then has a step to finish and a file to write.
            plan = attrs.evolve(plan, grace_seconds=plan.timeout)
        is_sharded = plan.shards_model

        # A model on the meta device may be too large for any one process, so it stays there.
        is_meta = any(each.is_meta for each in model.parameters())
        wants_model = not is_meta and any(each is model for each in changes)

        def in_worker(worker: Worker) -> _Outcome[R] | None:
            is_caller = os.getpid() == caller
            if is_caller and not is_sharded and not is_meta:
                with borrowed(model):
                    return _Outcome(job(ModelRun(worker, model, DeferredTermination(), is_sharded)))
            own = copy.deepcopy(model) if is_caller else model
            # XLA numbers its ranks by the chips' places, so rank 0 may be any local one, or none.
            returns = is_caller or worker.is_main or worker.local_rank == 0
            watch = Watch(changes, own, steps) if returns and not is_caller else None
            before = plain_attributes(own)
            result = job(ModelRun(worker, own, DeferredTermination(), is_sharded))
            state = ModelState.of(own, before, keep=returns) if wants_model else None
            states = {
                at: each.state_dict()
                for at, each in enumerate(changes)
                if isinstance(each, Stateful) and each is not model and not is_caller
            }
            if not returns:
                return None
            return _Outcome(result, worker.rank, state, states, watch.changes() if watch else None)

        outcome = min(filter(None, run(plan, in_worker)), key=lambda each: each.rank)
        _bring_back(outcome, model, changes, steps)
        return outcome.result


def _bring_back(
    outcome: _Outcome[R], model: nn.Module, changes: Sequence[object], steps: Sequence[object]
) -> None:
    lost = outcome.changes.apply([*changes, *steps]) if outcome.changes else []
    for at, each in enumerate(changes):
        if at in outcome.states and isinstance(each, Stateful):
            each.load_state_dict(outcome.states[at])
    if outcome.model:
        outcome.model.load_into(model)
    if names := [*dict.fromkeys(each.name for each in lost if each.root >= len(changes))]:
        warn(
            f"The step function changed {first_names(names)} in the worker processes, and those "
            "changes are not copied back to this process. Return metrics from the step, collect "
            "them in a callback, or start the script with torchrun."
        )
    # An object with a state has said what matters about it.
    unsaid = set(range(len(changes))) - outcome.states.keys()
    if names := [each.name for each in lost if each.root in unsaid]:
        warn(
            f"The workers changed {first_names(names)}, which cannot be sent back, so this process "
            "still has the old value. Define state_dict and load_state_dict for the state to keep, "
            "or start the script with torchrun."
        )
