"""The backward pass and the optimizer's step, with the calls to the strategy in their order."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.dtensors import full_tensor, is_sharded
from torchbay.distributed.fillers import Fillers, FillerWeight
from torchbay.engine.compiling import never_compiled
from torchbay.engine.precision import LossScaler
from torchbay.engine.preparing import PreparedModels
from torchbay.errors import MisconfigurationException
from torchbay.strategies.autograd_graph import has_collective
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    StrategyRuntime,
    SupportsStep,
)
from torchbay.strategies.single import SingleRuntime


class Stepper:
    def __init__(
        self,
        runtime: StrategyRuntime,
        models: PreparedModels,
        collectives: Collectives,
        scaler: LossScaler | None,
        fillers: Fillers,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._runtime, self._models, self._size = runtime, models, collectives.world_size
        self._scaler, self._fillers, self._has_scaled = scaler, fillers, False
        self._own_step = runtime.step if isinstance(runtime, SupportsStep) else None
        self._is_single = type(runtime) is SingleRuntime
        #: Whether `backward` and `step` add nothing to torch's own.
        self.is_plain = self._is_single and not scaler
        #: ``None`` where no strategy has to hear of a step.
        self._direct: DirectSteps | None = None
        if not self.is_plain:
            self._direct = DirectSteps(
                self._begin_direct_step, runtime.after_step, collectives, cleanups
            )

    def backward(self, loss: Tensor, weight: float) -> None:
        while self._models.unset:  # In case the program does not call the model's own forward.
            self._models.unset[-1].check()
            self._models.unset.pop()
        if weight != 1.0:
            if not weight and self._is_single:
                return  # Zero times the mean over an empty batch would be NaN.
            loss = loss * float(weight)
        if self._scaler:
            loss, self._has_scaled = self._scaler.scale(loss), True
        if self._direct is None:
            loss.backward()  # type: ignore[no-untyped-call]  # torch leaves it unannotated
        else:
            self._fillers.confirm(weight)
            # Through a collective, a real batch of weight 0 still matters to the other ranks.
            is_void = weight == 0 and (type(weight) is FillerWeight or not has_collective(loss))
            self._runtime.backward(BackwardPass(loss, is_void))
            self._fillers.forget()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        if model in self._models:
            return self._runtime.no_sync(model)
        if self._size > 1:
            raise MisconfigurationException(
                f"no_sync got a {type(model).__name__} that this worker has not prepared. "
                "Pass the model that prepare returned."
            )
        return contextlib.nullcontext()

    def step(self, optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
        if self._direct is None:
            if max_norm is not None:
                return self._clip_and_step(optimizer, max_norm)
            optimizer.step()
            return None
        held = _parameters_of(optimizer)
        if self._scaler and not self._has_scaled and _has_gradients(optimizer):
            raise MisconfigurationException(
                "With precision='16-mixed', worker.step unscales the gradients, but no loss has "
                "been scaled. Call worker.backward(loss) in place of loss.backward()."
            )
        step = OptimizerStep(optimizer, self._models.owners(optimizer, held))
        self._runtime.before_step(step)
        self._direct.is_paused = True
        try:
            if self._own_step:
                norm = self._own_step(step, max_norm)
            else:
                norm = self._clip_and_step(optimizer, max_norm)
        finally:
            self._direct.is_paused = False
        self._runtime.after_step(step)
        return norm

    def _clip_and_step(self, optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
        # torch's scaler refuses a step without gradients, as after a batch of weight 0.
        norm, scaler = None, self._scaler if self._scaler and _has_gradients(optimizer) else None
        if max_norm is not None:
            if scaler:
                scaler.unscale(optimizer)
            norm = _clip([*_parameters_of(optimizer).values()], max_norm)
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
        return norm

    def _begin_direct_step(self, optimizer: Optimizer) -> OptimizerStep | None:
        """An optimizer that holds nothing of a prepared model makes no collective."""
        held = _parameters_of(optimizer)
        if not (owners := self._models.owners(optimizer, held)):
            return None
        if self._has_scaled:
            raise MisconfigurationException(
                "With precision='16-mixed', worker.backward scales the gradients up, and "
                "optimizer.step() would not scale them down. Call worker.step(optimizer)."
            )
        self._runtime.before_step(step := OptimizerStep(optimizer, owners))
        return step


def _parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    return {id(each): each for group in optimizer.param_groups for each in group["params"]}


def _clip(parameters: list[Tensor], max_norm: float) -> Tensor:
    """torch cannot take one norm of plain tensors and sharded ones, or of several meshes."""
    by_mesh: dict[object, list[Tensor]] = {}
    for each in parameters:
        by_mesh.setdefault(each.device_mesh if is_sharded(each) else None, []).append(each)
    if len(by_mesh) < 2:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    gradients = ([p.grad for p in part if p.grad is not None] for part in by_mesh.values())
    norms = [full_tensor(nn.utils.get_total_norm(each)) for each in gradients if each]
    norm = nn.utils.get_total_norm(norms)
    for part in by_mesh.values():
        nn.utils.clip_grads_with_norm_(part, max_norm, norm)
    return norm


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(each.grad is not None for each in _parameters_of(optimizer).values())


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
