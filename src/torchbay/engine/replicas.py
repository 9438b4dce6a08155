"""A worker's prepared models, and the calls to its strategy in their order."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.core.contract import Contract
from torchbay.core.messages import listed, warn
from torchbay.data.loader import LoaderHooks
from torchbay.distributed.broadcast import is_dense
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group
from torchbay.engine.batchnorm import SyncedBatchNorm
from torchbay.engine.direct_steps import DirectSteps
from torchbay.engine.equal_start import Inventory, start_equal
from torchbay.engine.meta_models import UnsetTensors
from torchbay.engine.models import move_model
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer
from torchbay.engine.placing import Placer
from torchbay.engine.plan import Plan
from torchbay.engine.precision import LossScaler
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.strategies.autograd_graph import has_collective
from torchbay.strategies.backward import backpropagate
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    StrategyContext,
    StrategyRuntime,
    SupportsLoaderHooks,
    SupportsPrepareInParts,
    SupportsPrepareOptimizer,
    SupportsSharding,
    SupportsStep,
)
from torchbay.strategies.single import SingleRuntime

M = TypeVar("M", bound=nn.Module)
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
        self._device, self._group, self._scaler, self._is_filler = device, group, scaler, is_filler
        self._models: dict[nn.Module, Inventory] = {}
        self._collectives = Collectives(device, group, is_filler)
        context = StrategyContext(
            target=plan.target, device=device, collectives=self._collectives, timeout=plan.timeout
        )
        self._runtime = plan.strategy.start(context)
        strategy: object = plan.strategy
        runtime: object = self._runtime
        self._is_single = type(runtime) is SingleRuntime
        if not self._is_single:
            _require_runtime(strategy, runtime)
        cleanups.callback(self._runtime.close)
        self._own_step = runtime.step if isinstance(runtime, SupportsStep) else None
        self._placer, self._cleanups = Placer(device, group), cleanups
        self._unset: list[UnsetTensors] = []
        self._batchnorm = SyncedBatchNorm(group, is_filler, cleanups)
        #: ``None`` where no strategy has to hear of a step.
        self._direct: DirectSteps | None = None
        self._has_scaled = False
        #: Whether `backward` and `step` add nothing to torch's own.
        self.is_plain = self._is_single and not scaler
        if not self.is_plain:
            self._direct = DirectSteps(
                self._begin_direct_step, self._runtime.after_step, self._collectives, cleanups
            )
        self.loader_hooks = LoaderHooks()
        if isinstance(strategy, SupportsLoaderHooks):
            self.loader_hooks = strategy.loader_hooks(context)
        #: Whether a forward pass in eval mode makes collectives, so that no rank may skip one.
        self.needs_every_rank_in_forward = isinstance(
            strategy, SupportsSharding
        ) and strategy.shards_model(context.target)

    def prepare(
        self,
        model: M,
        *,
        sync_batchnorm: bool,
        initialize: Callable[[M], object] | None = None,
    ) -> None:
        inventory = self._models.get(model)
        if inventory is None:
            runtime: object = self._runtime
            in_parts = runtime if isinstance(runtime, SupportsPrepareInParts) else None
            if unset := self._placer.place(model, in_parts, initialize):
                self._unset.append(UnsetTensors(model, unset, self._cleanups))
            self._take_on(model)
        elif inventory.new_tensors(model):
            move_model(model, self._device)
            start_equal(model, inventory.new_tensors(model), self._group, self._device)
            self._take_on(model)
        if sync_batchnorm and self._group.size > 1:
            self._batchnorm.add(model)

    def build_optimizer(self, model: nn.Module, factory: OptimizerFactory[O]) -> O:
        optimizer = build_optimizer(factory, model, self._models, is_shared=self._group.size > 1)
        runtime: object = self._runtime
        if isinstance(runtime, SupportsPrepareOptimizer):
            runtime.prepare_optimizer(model, optimizer)
        return optimizer

    def backward(self, loss: Tensor, weight: float) -> None:
        while self._unset:  # In case the program does not call the model's own forward.
            self._unset[-1].check()
            self._unset.pop()
        if weight != 1.0:
            if not weight and self._is_single:
                return  # Zero times the mean over an empty batch would be NaN.
            loss = loss * weight
        if self._scaler:
            loss, self._has_scaled = self._scaler.scale(loss), True
        if self._direct is None:
            backpropagate(loss)
        else:
            # Through a collective, a real batch of weight 0 still matters to the other ranks.
            is_void = weight == 0 and (self._is_filler() or not has_collective(loss))
            self._runtime.backward(BackwardPass(loss, is_void))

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
        step = self._begin_step(OptimizerStep(optimizer, self._owners(held)), held)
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
            norm = nn.utils.clip_grad_norm_(_parameters_of(optimizer).values(), max_norm)
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
        return norm

    def _begin_direct_step(self, optimizer: Optimizer) -> OptimizerStep | None:
        """An optimizer that holds nothing of a prepared model makes no collective."""
        held = _parameters_of(optimizer)
        if not (owners := self._owners(held)):
            self._warn_of_strays(
                optimizer, [p for p in held.values() if isinstance(p, nn.Parameter)]
            )
            return None
        if self._has_scaled:
            raise MisconfigurationException(
                "With precision='16-mixed', worker.backward scales the gradients up, and "
                "optimizer.step() would not scale them down. Call worker.step(optimizer)."
            )
        return self._begin_step(OptimizerStep(optimizer, owners), held)

    def _begin_step(self, step: OptimizerStep, held: Mapping[int, Tensor]) -> OptimizerStep:
        self._runtime.before_step(step)
        for model in step.models:
            if (inventory := self._models[model]).is_outdated(model):
                if inventory.new_parameters(model):  # Ones that this optimizer lacks.
                    self._adopt(model)
                elif self._group.size > 1 and (added := inventory.new_buffers(model)):
                    warn(  # Perhaps on this rank alone, so it cannot ask the others.
                        f"The buffer {added[0][0]} was added after prepare, so each rank keeps "
                        "its own. Call worker.prepare(model) again after changing a model."
                    )
        self._warn_of_strays(step.optimizer, [held[each] for each in self._unknown(held)])
        return step

    def _warn_of_strays(self, optimizer: Optimizer, unknown: list[Tensor]) -> None:
        if self._group.size > 1 and (strays := [p for p in unknown if p.grad is not None]):
            warn(
                f"The {type(optimizer).__name__} trains {len(strays)} parameter(s) outside every "
                f"prepared model, one of shape {tuple(strays[0].shape)}. torchbay does not "
                "average their gradients. Put them in a module, and prepare that."
            )

    def _owners(self, held: Mapping[int, Tensor]) -> list[nn.Module]:
        if unknown := self._unknown(held):
            for model in [*self._models]:
                if not unknown.isdisjoint(map(id, model.parameters())):
                    self._adopt(model)
        return [
            model
            for model, inventory in self._models.items()
            if not held.keys().isdisjoint(inventory.parameters)
        ]

    def _unknown(self, held: Mapping[int, Tensor]) -> set[int]:
        return set(held).difference(*[each.parameters for each in self._models.values()])

    def _adopt(self, model: nn.Module) -> None:
        """Take on what was added to a model with no second call of `prepare`."""
        if self._group.size > 1:
            added = self._models[model].new_tensors(model)
            before = [each.detach().clone() for each in added if is_dense(each)]
            start_equal(model, added, self._group, self._device)
            has_changed = not all(map(torch.equal, before, filter(is_dense, added)))
            if any(self._collectives.all_gather(has_changed)):
                warn(
                    f"The {type(model).__name__} gained parameters after prepare, whose values "
                    "differed between the ranks. They now have rank 0's values, but this step's "
                    "gradients were computed before that. Call worker.prepare(model) again after "
                    "changing a model."
                )
        self._take_on(model)

    def _take_on(self, model: nn.Module) -> None:
        self._runtime.prepare(model)
        self._models[model] = Inventory.of(model)
        self._batchnorm.follow(model)


def _parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    return {id(each): each for group in optimizer.param_groups for each in group["params"]}


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(each.grad is not None for each in _parameters_of(optimizer).values())


def _require_runtime(strategy: object, runtime: object) -> None:
    contract = Contract(StrategyRuntime)
    if problems := contract.problems(runtime, is_class=False):
        headline = f"{type(strategy).__name__}.start did not return a StrategyRuntime"
        raise ContractError(listed(headline, problems))
    for message in contract.misspelt_hooks(type(runtime)):
        warn(message)
