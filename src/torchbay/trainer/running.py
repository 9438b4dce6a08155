"""`ModelEngine`: an `Engine` that works on the caller's own model, wherever the workers are."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch
from torch import nn

from torchbay.checkpoint.states import Stateful
from torchbay.engine.engine import Engine, run
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.joining import own_device
from torchbay.launch.references import name_within
from torchbay.launch.refusals import NotSentError
from torchbay.launch.termination import DeferredTermination, forking_loader_workers
from torchbay.selection.backend import Hooks
from torchbay.trainer.model_state import ModelState, borrowed, plain_attributes
from torchbay.trainer.step_variables import StepVariables, warn_of_step_variables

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
    rank: int
    is_caller: bool
    #: The digests of the steps' own variables, at the start and at the end.
    variables: tuple[dict[str, str | None], dict[str, str | None]]
    #: The rest is left out by a rank whose answer is not needed. A result may be ``None``.
    results: list[R] = attrs.field(factory=list)
    model: ModelState | None = None
    #: By position in ``changes``. Any: a state holds whatever its owner put there.
    states: dict[int, Any] = attrs.field(factory=dict)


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

        The model stays on its device and in its modes. `changes` are the objects that the job
        is meant to change, such as the model and the callbacks. Where it works on a copy of one,
        the state comes back. A warning names the variables of `steps` that the ranks disagree on.
        """
        plan, caller = self._plan, os.getpid()
        if defers_sigterm:  # The job then has a step to finish and a file to write.
            plan = attrs.evolve(plan, grace_seconds=plan.timeout)
        is_sharded = plan.shards_model

        # A model on the meta device may be too large for any one process, so it stays there.
        is_meta = any(each.is_meta for each in model.parameters())
        wants_model = not is_meta and any(each is model for each in changes)

        trains_copy = is_sharded or is_meta

        def in_worker(worker: Worker) -> _Outcome[R]:
            is_caller = os.getpid() == caller
            # XLA numbers its ranks by the chips' places, so rank 0 may be any local one, or none.
            returns = is_caller or worker.is_main or worker.local_rank == 0
            is_watched = plan.cluster is None and (worker.world_size > 1 or not is_caller)
            variables = StepVariables(steps if is_watched else (), model)
            own = copy.deepcopy(model) if trains_copy else model
            is_in_place = is_caller and not trains_copy
            before, start = plain_attributes(own) if not is_in_place else {}, variables.digests()
            with contextlib.ExitStack() as contexts:
                if trains_copy:
                    contexts.enter_context(_showing(model, own))
                elif is_caller:
                    contexts.enter_context(borrowed(model))
                if defers_sigterm:
                    contexts.enter_context(forking_loader_workers())
                result = job(ModelRun(worker, own, DeferredTermination(), is_sharded))
            outcome = _Outcome[R](worker.rank, is_caller, (start, variables.digests()))
            # Every rank takes part in gathering a sharded model.
            is_needed = wants_model and not is_in_place and (returns or is_sharded)
            state = ModelState.of(own, before, keep=returns) if is_needed else None
            states = {
                at: each.state_dict()
                for at, each in enumerate(changes)
                if isinstance(each, Stateful) and each is not model and returns and not is_caller
            }
            if not returns:
                return outcome
            return attrs.evolve(outcome, results=[result], model=state, states=states)

        try:
            outcomes = sorted(run(plan, in_worker), key=lambda each: each.rank)
        except NotSentError as error:
            _blame_callback(error, [each for each in changes if each is not model])
            raise
        outcome = next(each for each in outcomes if each.results)
        for at, each in enumerate(changes):
            if at in outcome.states and isinstance(each, Stateful):
                each.load_state_dict(outcome.states[at])
        if outcome.model:
            outcome.model.load_into(model)
        warn_of_step_variables([each.variables for each in outcomes], outcome.is_caller)
        return outcome.results[0]


@contextlib.contextmanager
def _showing(model: nn.Module, trained: nn.Module) -> Iterator[None]:
    """Inside, the model's layers have the attributes of the copy's.

    A step or a callback that holds the model would otherwise use weights that never change.
    """
    with contextlib.ExitStack() as undo:
        for layer, twin in list(zip(model.modules(), trained.modules(), strict=True)):
            undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
            object.__setattr__(layer, "__dict__", vars(twin))
        yield


def _blame_callback(error: NotSentError, callbacks: Sequence[object]) -> None:
    for callback in callbacks if error.culprit is not None else ():
        part = name_within(callback, error.culprit)
        if part or callback is error.culprit:
            kind = type(callback).__name__
            raise MisconfigurationException(
                f"The callback {kind} cannot be sent to the other ranks"
                f"{f' because of {part}' if part else ''}. If only rank 0 needs it, as for a "
                f"writer or a tracker's run, pass rank_zero_only({kind}(...)). Otherwise create "
                "what does not pickle in on_fit_start, or start the script with torchrun."
            ) from error
