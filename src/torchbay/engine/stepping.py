"""The backward pass and the optimizer's step, with the calls to the strategy in their order."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.dtensors import full_tensor, is_sharded
from torchbay.distributed.fillers import Fillers, FillerWeight
from torchbay.engine.checking import require_prepared
from torchbay.engine.compiling import never_compiled
from torchbay.engine.precision import LossScaler
from torchbay.engine.preparing import PreparedModels
from torchbay.errors import MisconfigurationException
from torchbay.strategies.autograd_graph import has_collective, without_nans
from torchbay.strategies.protocols import BackwardPass, OptimizerStep, StrategyRuntime, SupportsStep
from torchbay.strategies.single import SingleRuntime


class Stepper:
    def __init__(
        self,
        runtime: StrategyRuntime,
        models: PreparedModels,
        ranks: Collectives,
        scaler: LossScaler | None,
        fillers: Fillers,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._runtime, self._models, self._ranks = runtime, models, ranks
        self._scaler, self._fillers, self._has_scaled = scaler, fillers, False
        self._own_step = runtime.step if isinstance(runtime, SupportsStep) else None
        self._is_single = type(runtime) is SingleRuntime
        #: Whether `backward` and `step` add nothing to torch's own.
        self.is_plain = self._is_single and not scaler
        #: While `step` is at work, the hooks for a direct ``optimizer.step()`` do nothing.
        self.is_stepping = False
        self._direct_step: OptimizerStep | None = None
        if not self.is_plain:  # The hooks are global, as a program may build an optimizer anywhere.
            before, after = never_compiled(self._before_direct), never_compiled(self._after_direct)
            cleanups.enter_context(register_optimizer_step_pre_hook(before))
            cleanups.enter_context(register_optimizer_step_post_hook(after))

    def backward(self, loss: Tensor, weight: float) -> None:
        while self._models.unset:  # In case the program does not call the model's own forward.
            self._models.unset[-1].check()
            self._models.unset.pop()
        if weight != 1.0:
            if not weight and self._is_single:
                return  # Zero times the mean over an empty batch would be NaN.
            loss = loss * float(weight)
        if self.is_plain:
            loss.backward()  # type: ignore[no-untyped-call]  # torch leaves it unannotated
            return
        if self._scaler:
            loss, self._has_scaled = self._scaler.scale(loss), True
        self._fillers.confirm(weight)
        # Through a collective, a real batch of weight 0 still matters to the other ranks.
        if weight == 0 and type(weight) is not FillerWeight and has_collective(loss):
            with without_nans(loss):
                self._runtime.backward(BackwardPass(loss, is_filler=False))
        else:
            self._runtime.backward(BackwardPass(loss, weight == 0))
        self._fillers.forget()

    def step(self, optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
        if self.is_plain:
            return self._clip_and_step(optimizer, max_norm)
        if self._scaler and not self._has_scaled and _has_gradients(optimizer):
            raise MisconfigurationException(
                "With precision='16-mixed', worker.step unscales the gradients, but no loss has "
                "been scaled. Call worker.backward(loss) in place of loss.backward()."
            )
        self._runtime.before_step(step := self._step_of(optimizer))
        self.is_stepping = True
        try:
            if self._own_step:
                norm = self._own_step(step, max_norm)
            else:
                norm = self._clip_and_step(optimizer, max_norm)
        finally:
            self.is_stepping = False
        self._runtime.after_step(step)
        return norm

    def _step_of(self, optimizer: Optimizer) -> OptimizerStep:
        held, models = _parameters_of(optimizer), self._models.inventories
        if self._ranks.world_size > 1:
            require_prepared(optimizer, held, models)
        owners = [each for each in models if not held.keys().isdisjoint(models[each].parameters)]
        return OptimizerStep(optimizer, owners)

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

    # Any: the arguments of `Optimizer.step`, whatever they are.
    def _before_direct(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # An optimizer that holds nothing of a prepared model makes no collective.
        if self.is_stepping or not (step := self._step_of(optimizer)).models:
            return None
        if self._has_scaled:
            raise MisconfigurationException(
                "With precision='16-mixed', worker.backward scales the gradients up, and "
                "optimizer.step() would not scale them down. Call worker.step(optimizer)."
            )
        self._runtime.before_step(step)
        self._direct_step = step
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(self._mean_loss, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(self._mean_loss, args[1]), *args[2:]), kwargs
        return None

    def _after_direct(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # Where one optimizer steps another, the inner one ends the step.
        if not self.is_stepping and (step := self._direct_step):
            self._direct_step = None
            self._runtime.after_step(step)

    def _mean_loss(self, closure: Callable[[], object]) -> object:
        """A line search, as in LBFGS, must see the same loss on every rank."""
        if isinstance(loss := closure(), float):
            return self._ranks.sync_metrics({"loss": loss})["loss"]
        return self._ranks.all_reduce(loss) if isinstance(loss, Tensor) else loss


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
