"""A worker's prepared models."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.core.messages import warn
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group, is_dense
from torchbay.engine.batchnorm import SyncedBatchNorm
from torchbay.engine.checking import Inventory, warn_of_strays
from torchbay.engine.meta_models import UnsetTensors
from torchbay.engine.models import move_model
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer
from torchbay.engine.placing import Placer, start_equal
from torchbay.strategies.protocols import (
    OptimizerStep,
    StrategyRuntime,
    SupportsPrepareInParts,
    SupportsPrepareOptimizer,
)

M = TypeVar("M", bound=nn.Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it reads well beside its bound


class PreparedModels:
    def __init__(
        self,
        runtime: StrategyRuntime,
        collectives: Collectives,
        group: Group,
        is_filler: Callable[[], bool],
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._runtime, self._collectives, self._group = runtime, collectives, group
        self._device, self._cleanups = collectives.device, cleanups
        self._models: dict[nn.Module, Inventory] = {}
        self._placer = Placer(self._device, group)
        self._batchnorm = SyncedBatchNorm(group, is_filler, cleanups)
        #: The models from the meta device that have not been used yet.
        self.unset: list[UnsetTensors] = []

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._models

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
                self.unset.append(UnsetTensors(model, unset, self._cleanups))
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

    def follow_changes(self, step: OptimizerStep, held: Mapping[int, Tensor]) -> None:
        for model in step.models:
            if (inventory := self._models[model]).is_outdated(model):
                if inventory.new_parameters(model):  # Ones that this optimizer lacks.
                    self._adopt(model)
                elif self._group.size > 1 and (added := inventory.new_buffers(model)):
                    warn(  # Perhaps on this rank alone, so it cannot ask the others.
                        f"The buffer {added[0][0]} was added after prepare, so each rank keeps "
                        "its own. Call worker.prepare(model) again after changing a model."
                    )
        if self._group.size > 1:
            warn_of_strays(step.optimizer, [held[each] for each in self._unknown(held)])

    def owners(self, held: Mapping[int, Tensor]) -> list[nn.Module]:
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
