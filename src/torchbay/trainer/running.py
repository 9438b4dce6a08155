"""Running a job on the caller's own model, wherever the workers are."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
from torch import nn

from torchbay.checkpoint.states import Stateful
from torchbay.engine.engine import run
from torchbay.engine.plan import Plan
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.references import name_within
from torchbay.launch.refusals import NotSentError
from torchbay.launch.termination import forking_loader_workers
from torchbay.trainer.model_state import ModelState, borrowed, plain_attributes
from torchbay.trainer.options import Settings
from torchbay.trainer.step_variables import watching_steps

R = TypeVar("R")


@attrs.frozen
class ModelRun:
    worker: Worker
    #: The caller's model, and the one to work on, which may be a copy. Any: it has the same type.
    given: nn.Module
    model: Any
    #: Whether every forward pass makes collectives, so that no rank may skip one.
    is_sharded: bool


@attrs.frozen
class _Outcome(Generic[R]):
    rank: int
    result: R
    model: ModelState | None
    #: Those of the callbacks, by position. Any: a state holds whatever its owner put there.
    states: dict[int, Any]


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in model.parameters())


def run_with(
    plan: Plan,
    model: nn.Module,
    job: Callable[[ModelRun], R],
    steps: Sequence[object],
    fit: Settings | None,
) -> R:
    """Run `job` in each worker, and return the result of the lowest rank here.

    The model stays on its device and in its modes. Where a `fit` works on a copy of it or of a
    callback, the state comes back.
    """
    caller, callbacks = os.getpid(), fit.callbacks if fit else ()
    stateful = [each for each in callbacks if isinstance(each, Stateful)]
    if defers_sigterm := bool(fit and fit.last):  # It has a step to finish and a file to write.
        plan = attrs.evolve(plan, grace_seconds=plan.timeout)
    # A model on the meta device may be too large for any one process, so it stays there.
    is_sharded, is_meta = plan.shards_model, is_on_meta(model)

    def in_worker(worker: Worker) -> _Outcome[R] | None:
        is_caller = os.getpid() == caller
        own = copy.deepcopy(model) if is_sharded or is_meta else model
        is_in_place = is_caller and own is model
        before = {} if is_in_place else plain_attributes(own)
        with contextlib.ExitStack() as contexts:
            if plan.cluster is None and (worker.world_size > 1 or not is_caller):
                contexts.enter_context(watching_steps(steps, model, worker, is_caller=is_caller))
            if own is not model:
                contexts.enter_context(_showing(model, own))
            elif is_caller:
                contexts.enter_context(borrowed(model))
            if defers_sigterm:
                contexts.enter_context(forking_loader_workers())
            result = job(ModelRun(worker, model, own, is_sharded))
        # XLA numbers its ranks by the chips' places, so rank 0 may be any local one, or none.
        returns = is_caller or worker.is_main or worker.local_rank == 0
        # Every rank takes part in gathering a sharded model.
        is_needed = fit and not (is_meta or is_in_place) and (returns or is_sharded)
        weights = ModelState.of(own, before, keep=returns) if is_needed else None
        if not returns:
            return None
        states = {} if is_caller else {at: each.state_dict() for at, each in enumerate(stateful)}
        return _Outcome(worker.rank, result, weights, states)

    try:
        outcome = min(filter(None, run(plan, in_worker)), key=lambda each: each.rank)
    except NotSentError as error:
        _blame_callback(error, callbacks)
        raise
    for at, state in outcome.states.items():
        stateful[at].load_state_dict(state)
    if outcome.model:
        outcome.model.load_into(model)
    return outcome.result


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
