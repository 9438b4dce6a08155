"""Telling the strategy of ``optimizer.step()`` calls that do not go through `Worker.step`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchbay.distributed.collectives import Collectives
from torchbay.engine.compiling import never_compiled
from torchbay.strategies.protocols import OptimizerStep


class DirectSteps:
    """The hooks are global, because a program may build an optimizer anywhere."""

    def __init__(
        self,
        begin: Callable[[Optimizer], OptimizerStep | None],
        end: Callable[[OptimizerStep], None],
        collectives: Collectives,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._begin, self._end, self._collectives = begin, end, collectives
        self._unfinished: OptimizerStep | None = None
        #: Set while `Worker.step` is at work.
        self.is_paused = False
        cleanups.enter_context(register_optimizer_step_pre_hook(never_compiled(self._before)))
        cleanups.enter_context(register_optimizer_step_post_hook(never_compiled(self._after)))

    # Any, here and below: the arguments of `Optimizer.step`, whatever they are.
    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.is_paused or (step := self._begin(optimizer)) is None:
            return None
        self._unfinished = step
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._with_mean_loss(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._with_mean_loss(args[1]), *args[2:]), kwargs
        return None

    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # Where one optimizer steps another, the inner one ends the step.
        if not self.is_paused and (step := self._unfinished):
            self._unfinished = None
            self._end(step)

    def _with_mean_loss(self, closure: Callable[[], object]) -> Callable[[], object]:
        """A line search, as in LBFGS, must see the same loss on every rank."""

        def averaged() -> object:
            loss = closure()
            if isinstance(loss, float):
                return self._collectives.sync_metrics({"loss": loss})["loss"]
            return self._collectives.all_reduce(loss) if isinstance(loss, torch.Tensor) else loss

        return averaged
