"""A worker's prepared models, and the calls to its strategy in their order."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.core.contract import Contract
from torchbay.core.messages import listed
from torchbay.data.loader import LoaderHooks
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group
from torchbay.engine.batchnorm import synced_batchnorm
from torchbay.engine.models import move_model
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer
from torchbay.engine.plan import Plan
from torchbay.engine.precision import LossScaler
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    StrategyContext,
    StrategyRuntime,
    SupportsLoaderHooks,
)

O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it reads well beside its bound


class Replicas:
    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        group: Group,
        scaler: LossScaler | None,
        is_filler: Callable[[], bool],
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._device, self._group, self._scaler = device, group, scaler
        self._is_filler, self._cleanups = is_filler, cleanups
        self._models: list[nn.Module] = []
        collectives = Collectives(device, group, is_filler)
        context = StrategyContext(
            target=plan.target, device=device, collectives=collectives, timeout=plan.timeout
        )
        self._runtime = plan.strategy.start(context)
        strategy: object = plan.strategy
        if problems := Contract(StrategyRuntime).problems(self._runtime, is_class=False):
            headline = f"{type(strategy).__name__}.start did not return a StrategyRuntime"
            raise ContractError(listed(headline, problems))
        cleanups.callback(self._runtime.close)
        hooks = (
            strategy.loader_hooks(context) if isinstance(strategy, SupportsLoaderHooks) else None
        )
        self.loader_hooks = hooks or LoaderHooks()

    def prepare(self, model: nn.Module, *, sync_batchnorm: bool) -> None:
        if model in self._models:
            return
        move_model(model, self._device)
        if self._group.size > 1:
            self._start_equal(model)
        self._runtime.prepare(model)
        self._models.append(model)
        if sync_batchnorm and self._group.size > 1:
            self._cleanups.enter_context(synced_batchnorm(model, self._group, self._is_filler))

    def build_optimizer(self, model: nn.Module, factory: OptimizerFactory[O]) -> O:
        built = build_optimizer(factory, model, self._models, is_shared=self._group.size > 1)
        if self._group.size > 1:
            # For those who call optimizer.step() themselves.
            step = OptimizerStep(built, [model])
            hook = built.register_step_pre_hook(lambda *_: self._runtime.before_step(step))
            self._cleanups.callback(hook.remove)
        return built

    def backward(self, loss: Tensor, weight: float) -> None:
        if weight != 1.0:
            loss = loss * weight
        if self._scaler:
            loss = self._scaler.scale(loss)
        self._runtime.backward(BackwardPass(loss, weight == 0 and self._is_filler()))

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        if model in self._models:
            return self._runtime.no_sync(model)
        if self._group.size > 1:
            raise MisconfigurationException(
                f"no_sync got a {type(model).__name__} that this worker has not prepared. "
                "Pass the model that prepare returned."
            )
        return contextlib.nullcontext()

    def step(self, optimizer: Optimizer, max_norm: float | None) -> Tensor | None:
        step, norm = OptimizerStep(optimizer, self._models), None
        self._runtime.before_step(step)
        if max_norm is not None:
            if self._scaler:
                self._scaler.unscale(optimizer)
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            norm = nn.utils.clip_grad_norm_(parameters, max_norm)
        if self._scaler:
            self._scaler.step(optimizer)
        else:
            optimizer.step()
        self._runtime.after_step(step)
        return norm

    def _start_equal(self, model: nn.Module) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise MisconfigurationException(
                f"The {type(model).__name__} has lazy parameters, which cannot be copied to other "
                "ranks. Call it once on a batch first."
            )
        shapes = repr([(tuple(each.shape), each.dtype, each.requires_grad) for each in tensors])
        for rank, theirs in enumerate(self._group.gather(shapes.encode())):
            if theirs != shapes.encode():
                raise MisconfigurationException(
                    f"The {type(model).__name__} of rank {self._group.rank} differs from that of "
                    f"rank {rank} in its tensors' shapes or types. Build the same model on every "
                    "rank."
                )
        self._group.broadcast_tensors(tensors)
