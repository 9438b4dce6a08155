"""`Worker`: one rank's view of a run."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from torchbay.checkpoint import migrations
from torchbay.checkpoint.checkpointer import Checkpointer
from torchbay.checkpoint.states import Stateful, on_host
from torchbay.core.options import flag, positive_number
from torchbay.data.batches import mover
from torchbay.data.kinds import is_loader_function
from torchbay.data.loader import LoaderContext, LoaderHooks, PreparedLoader
from torchbay.data.weights import BatchWeight
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.counts import Counts
from torchbay.distributed.fillers import Fillers
from torchbay.distributed.groups import Group
from torchbay.engine.compiling import compiled_only_with_its_caller, never_compiled
from torchbay.engine.models import require_module
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer, require_factory
from torchbay.engine.plan import Plan
from torchbay.engine.precision import LossScaler, autocaster
from torchbay.engine.preparing import PreparedModels
from torchbay.engine.randomness import Randomness
from torchbay.engine.stepping import Stepper
from torchbay.errors import MisconfigurationException
from torchbay.selection.device import Device
from torchbay.strategies.choice import start_runtime
from torchbay.strategies.protocols import (
    StrategyContext,
    SupportsLoaderHooks,
    SupportsPrepareOptimizer,
)

B = TypeVar("B")
M = TypeVar("M", bound=nn.Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it pairs with M


class Worker(Collectives):
    """The object that `Engine.spawn` passes to its function. Do not create one yourself.

    Every rank must make the same calls in the same order, except for `to_device`, `autocast` and
    `device_stats`.
    """

    def __init__(
        self,
        plan: Plan,
        own: Device,
        group: Group,
        randomness: Randomness,
        cleanups: contextlib.ExitStack,
    ) -> None:
        super().__init__(device := own.torch_device, group, fillers := Fillers())
        self._own, self._randomness, self._mark_step = own, randomness, randomness.mark_step
        self._autocast = autocaster(device.type, plan.precision)
        scaler = LossScaler(device.type) if plan.precision == "16-mixed" else None
        context = StrategyContext(
            target=plan.target, device=device, collectives=self, timeout=plan.timeout
        )
        self._runtime = runtime = start_runtime(plan.strategy, context)
        cleanups.callback(runtime.close)
        self._models = PreparedModels(runtime, device, group, fillers, cleanups)
        self._stepper = Stepper(runtime, self._models, self, scaler, fillers, cleanups)
        self._backward, self._step = self._stepper.backward, self._stepper.step
        if not self._stepper.is_plain:  # torch.compile cannot trace a strategy.
            self._backward, self._step = never_compiled(self._backward), never_compiled(self._step)
        self._checkpointer = Checkpointer(self, randomness, scaler)
        pinned = bool(own.hooks.pinned_transfers and own.hooks.pinned_transfers())
        self._move = mover(device)  # It blocks, because the caller may refill a pinned buffer.
        strategy: object = plan.strategy
        hooks = (
            strategy.loader_hooks(context)
            if isinstance(strategy, SupportsLoaderHooks)
            else LoaderHooks()
        )
        self._loaders = LoaderContext(
            self,
            Counts(self, plan.timeout, cleanups),
            plan.seed,
            randomness.diverge,
            hooks,
            mover(device, pinned=pinned),
            self._mark_step,
            pinned,
            migrations.loader_state,
            fillers,
        )
        cleanups.callback(self._loaders.close)

    @overload
    def prepare(
        self,
        model: M,
        *,
        sync_batchnorm: bool = False,
        initialize: Callable[[M], object] | None = None,
    ) -> M: ...
    @overload
    def prepare(
        self,
        model: M,
        optimizer: OptimizerFactory[O],
        *,
        sync_batchnorm: bool = False,
        initialize: Callable[[M], object] | None = None,
    ) -> tuple[M, O]: ...
    def prepare(
        self,
        model: M,
        optimizer: OptimizerFactory[O] | None = None,
        *,
        sync_batchnorm: bool = False,
        initialize: Callable[[M], object] | None = None,
    ) -> M | tuple[M, O]:
        """Move the model in place, give it rank 0's weights, and keep the ranks in sync.

        `optimizer` is a factory that takes the parameters, because moving or sharding a model can
        replace them. With `sync_batchnorm`, batch statistics span all ranks. After adding or
        replacing a layer, prepare the model again.

        `initialize` is for a model built on the meta device: it is called once its tensors have
        been allocated. Without it, such a model must be loaded before its first use.
        """
        require_module(model)
        if optimizer is not None:
            require_factory(optimizer)
        self._models.prepare(model, sync_batchnorm=sync_batchnorm, initialize=initialize)
        if optimizer is None:
            return model
        built = build_optimizer(optimizer, model, self._models.inventories, self)
        runtime: object = self._runtime
        if isinstance(runtime, SupportsPrepareOptimizer):
            runtime.prepare_optimizer(model, built)
        self._checkpointer.watch(built)
        return model, built

    def prepare_loader(
        self,
        loader: Iterable[B] | Callable[[Worker], Iterable[B]],
        *,
        accumulate: int = 1,
        shard: bool | None = None,
        batch_weight: BatchWeight | None = None,
    ) -> PreparedLoader[B]:
        """A loader of this rank's batches, on its device. All ranks take the same number of steps.

        :param loader: An iterable of batches, or a function of this worker that returns one.
        :param accumulate: The number of batches in each optimizer step.
        :param shard: ``True`` splits the data among the ranks, and ``False`` means that it is this
            rank's shard already. By default it is split if it gives the same batches on all
            ranks, and is refused if it does not.
        :param batch_weight: Returns the number of items that a batch's loss averages over, such as
            tokens, to use instead of its number of samples. It gets the batch on the host.
        """
        return PreparedLoader(
            functools.partial(loader, self) if is_loader_function(loader) else loader,
            self._loaders,
            accumulate=accumulate,
            shard=shard,
            batch_weight=batch_weight,
        )

    def to_device(self, batch: B) -> B:
        """The batch, in containers of the same types, on this device. The original is untouched."""
        return self._move(batch)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """A context for the forward pass, in the run's precision."""
        return self._autocast()

    @compiled_only_with_its_caller
    def backward(self, loss: torch.Tensor, *, weight: float = 1.0) -> None:
        """Backpropagate ``loss * weight``, and average the gradients over the ranks."""
        self._backward(loss, weight)
        if self._mark_step:
            self._mark_step()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """A context in which gradients only accumulate locally. Put forward and backward inside."""
        if model in self._models.inventories:
            return self._runtime.no_sync(model)
        if self.world_size > 1:
            raise MisconfigurationException(
                f"no_sync got a {type(model).__name__} that this worker has not prepared. "
                "Pass the model that prepare returned."
            )
        return contextlib.nullcontext()

    def step(self, optimizer: Optimizer, *, max_norm: float | None = None) -> torch.Tensor | None:
        """Clip the gradients' total norm to `max_norm`, and step. It does not zero them.

        With `max_norm`, it returns the norm before clipping, on the device.
        """
        limit = None if max_norm is None else positive_number("max_norm", max_norm)
        norm = self._step(optimizer, limit)
        if self._mark_step:
            self._mark_step()
        return norm

    def device_stats(self) -> dict[str, float]:
        """The backend's statistics for this device, or else torch's. The dict may be empty."""
        return self._own.stats()

    def fork_random(self) -> contextlib.AbstractContextManager[None]:
        """A context that restores the random state on exit."""
        return self._randomness.forked()

    # Any, here and in `load`: a state holds whatever its owner put there.
    def state_dict(self, owner: Stateful) -> dict[str, Any]:
        """The full state of a model or an optimizer, on the host, even if it is sharded."""
        state: dict[str, Any] = on_host(owner.state_dict())
        return state

    def save(
        self, path: str | os.PathLike[str], contents: Mapping[str, object], *, sharded: bool = False
    ) -> None:
        """Write one file atomically. If that fails, every rank raises `CheckpointError`.

        Each value is an object with ``state_dict``, or plain data. Of plain data, rank 0's copy
        is saved, and of an object whose state differs between the ranks, each one's. The random
        states and the loss scale are saved too. With `sharded`, `path` becomes a
        folder to which each rank writes its own shard.
        """
        self._checkpointer.save(path, contents, sharded=flag("sharded", sharded))

    def load(
        self, path: str | os.PathLike[str], objects: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """Fill `objects` from a file, restore the random state, and return the file's other keys.

        If the checkpoint does not match the objects, every rank raises `CheckpointError` and
        nothing is changed. When `objects` are given, a sharded checkpoint does not return other
        models and optimizers.
        """
        return self._checkpointer.load(path, {} if objects is None else objects)
