"""Loading an open checkpoint into objects: every check comes before the first change."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.models import ModelLoad
from torchbay.checkpoint.optimizers import OptimizerLoad, Origin, Parameters
from torchbay.checkpoint.states import (
    RUN_KEY,
    Source,
    Stateful,
    read_like,
    read_state,
    tensor_mismatches,
)
from torchbay.core.messages import describe_error, did_you_mean, listed
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError

_MOST_PROBLEMS_SHOWN = 10


def kind_of(owner: object) -> str | None:
    """The name of torch's own class behind an optimizer or scheduler, which accept any state."""
    if not isinstance(owner, Optimizer | LRScheduler):
        return None
    return next(
        each.__name__ for each in type(owner).__mro__ if each.__module__.startswith("torch.optim")
    )


class Load:
    """One load into several objects. They are not changed until `apply` is called."""

    # Any: a checkpoint holds whatever its writer put there.
    def __init__(
        self,
        path: Path,
        saved: Mapping[str, Any],
        objects: Mapping[str, object],
        origins: MutableMapping[Optimizer, Origin],
    ) -> None:
        self._path, self._saved, self._objects = path, saved, objects
        states = {key: saved[key] for key in objects if isinstance(saved.get(key), Mapping)}
        self._models = {
            key: ModelLoad(each, states[key])
            for key, each in objects.items()
            if isinstance(each, nn.Module) and key in states
        }
        parameters = Parameters(objects, {key: each.state for key, each in self._models.items()})
        parameters.retyped = {p for each in self._models.values() for p in each.retyped()}
        descriptions = saved[RUN_KEY]["optimizers"]
        self._optimizers = {
            key: OptimizerLoad(each, states[key], descriptions.get(key), parameters, origins)
            for key, each in objects.items()
            if isinstance(each, Optimizer) and key in states
        }

    def require_fit(self) -> None:
        if problems := [problem for key in self._objects for problem in self._problems(key)]:
            more = len(problems) - _MOST_PROBLEMS_SHOWN
            shown = problems[:_MOST_PROBLEMS_SHOWN] + ([f"and {more} more"] if more > 0 else [])
            headline = (
                f"{self._path} does not match the objects given, so nothing was loaded. Build "
                "them as they were when it was saved"
            )
            raise CheckpointError(listed(headline, shown))

    def apply(self, source: Source, ranks: Collectives) -> None:
        # Other objects can be checked only by loading them, so they go first and can be undone.
        with contextlib.ExitStack() as undo:
            for key, target in self._objects.items():
                if key in self._models:
                    if any(ranks.all_gather(self._models[key].needs_trial)):
                        with agreed(ranks), self._as_checkpoint_error(key):
                            self._models[key].try_buffers(source, undo)
                elif isinstance(target, Stateful) and key not in self._optimizers:
                    before = copy.deepcopy(target.state_dict())
                    undo.callback(target.load_state_dict, before)
                    with agreed(ranks), self._as_checkpoint_error(key):
                        target.load_state_dict(read_state(source, self._saved[key], before))
            undo.pop_all()
        for key, target in self._objects.items():
            if part := self._models.get(key) or self._optimizers.get(key):
                with agreed(ranks):
                    part.fill(source)
            elif isinstance(target, Tensor):
                with agreed(ranks), torch.no_grad():
                    read = read_like(source, self._saved[key], target, in_place=True)
                    target.copy_(read)  # Nothing to do if it was read in place.

    def require_equal_ties(self, source: Source) -> None:
        for model in self._models.values():
            for first, second in model.unequal_ties(source):
                raise CheckpointError(
                    f"{first} and {second} are tied in this model, but differ in {self._path}, so "
                    "nothing was loaded. Build the model as it was when it was saved."
                )

    def _problems(self, key: str) -> Iterator[str]:
        if key not in self._saved:
            yield f"{key!r} is not in the checkpoint.{did_you_mean(key, self._saved)}"
            return
        target, saved = self._objects[key], self._saved[key]
        kind, saved_kind = kind_of(target), self._saved[RUN_KEY]["kinds"].get(key)
        if kind and saved_kind and kind != saved_kind:
            yield f"{key!r}: it is {kind}, but the checkpoint has the state of {saved_kind}"
        elif isinstance(target, Tensor):
            yield from (f"{key!r}: {each}" for each in tensor_mismatches("it", target, saved))
        elif part := self._models.get(key) or self._optimizers.get(key):
            yield from (f"{key!r}: {each}" for each in part.mismatches())
        elif isinstance(target, nn.Module | Optimizer):
            yield f"{key!r}: the checkpoint has a {type(saved).__name__}, not a state dict"

    @contextlib.contextmanager
    def _as_checkpoint_error(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise CheckpointError(
                f"{key!r} of {self._path} does not match the {type(self._objects[key]).__name__} "
                f"given ({describe_error(error)}), so nothing was loaded. Build the object as it "
                "was when it was saved."
            ) from error
