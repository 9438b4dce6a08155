"""A worker's prepared models."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group
from torchbay.engine.batchnorm import SyncedBatchNorm
from torchbay.engine.checking import Inventory, require_prepared
from torchbay.engine.meta_models import UnsetTensors
from torchbay.engine.models import move_model
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer
from torchbay.engine.placing import Placer, start_equal
from torchbay.strategies.protocols import (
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
        fillers: Fillers,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self._runtime, self._collectives, self._group = runtime, collectives, group
        self._device, self._cleanups = collectives.device, cleanups
        self._models: dict[nn.Module, Inventory] = {}
        self._placer = Placer(self._device, group)
        self._batchnorm = SyncedBatchNorm(group, fillers, cleanups)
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
            start_equal(model, [*inventory.new_tensors(model)], self._group, self._device)
            self._take_on(model)
        if sync_batchnorm and self._group.size > 1:
            self._batchnorm.add(model)

    def build_optimizer(self, model: nn.Module, factory: OptimizerFactory[O]) -> O:
        optimizer = build_optimizer(factory, model, self._models, self._collectives)
        runtime: object = self._runtime
        if isinstance(runtime, SupportsPrepareOptimizer):
            runtime.prepare_optimizer(model, optimizer)
        return optimizer

    def owners(self, optimizer: Optimizer, held: Mapping[int, Tensor]) -> list[nn.Module]:
        """The models whose parameters an optimizer holds, as it is about to step."""
        if self._group.size > 1:
            require_prepared(optimizer, held, self._models)
        return [
            model
            for model, inventory in self._models.items()
            if not held.keys().isdisjoint(inventory.parameters)
        ]

    def _take_on(self, model: nn.Module) -> None:
        self._runtime.prepare(model)
        self._models[model] = Inventory.of(model)
        self._batchnorm.follow(model)
