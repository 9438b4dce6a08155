"""`Worker`: one rank's view of a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from torchbay.checkpoint.checkpointer import Checkpointer
from torchbay.checkpoint.states import Stateful, on_host
from torchbay.core.options import positive_number
from torchbay.data.batches import mover
from torchbay.data.loader import LoaderContext, PreparedLoader
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group
from torchbay.engine.models import require_module
from torchbay.engine.optimizers import OptimizerFactory, require_factory
from torchbay.engine.plan import Plan
from torchbay.engine.precision import LossScaler, autocaster
from torchbay.engine.randomness import Randomness
from torchbay.engine.replicas import Replicas

B = TypeVar("B")
M = TypeVar("M", bound=nn.Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it pairs with M


class Worker(Collectives):
    """What `Engine.spawn` hands to its function. It cannot be made in any other way.

    Every rank must make the same calls in the same order, except for `to_device`, `autocast` and
    `device_stats`.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        group: Group,
        randomness: Randomness,
        cleanups: contextlib.ExitStack,
    ) -> None:
        super().__init__(device, group, lambda: self._loaders.is_filler)
        self._hooks, self._randomness = plan.backend.hooks, randomness
        self._mark_step = self._hooks.mark_step
        self._autocast = autocaster(device.type, plan.precision)
        scaler = LossScaler(device.type) if plan.precision == "16-mixed" else None
        self._replicas = Replicas(plan, device, group, scaler, self._is_filler, cleanups)
        self._checkpointer = Checkpointer(self, randomness, scaler)
        pinned = bool(self._hooks.pinned_transfers and self._hooks.pinned_transfers())
        self._move = mover(device, pinned=pinned)
        hooks = self._replicas.loader_hooks
        self._loaders: LoaderContext = LoaderContext(
            self, plan.seed, randomness.diverge, hooks, self._move, self._mark_step, pinned
        )

    @overload
    def prepare(self, model: M, *, sync_batchnorm: bool = False) -> M: ...
    @overload
    def prepare(
        self, model: M, optimizer: OptimizerFactory[O], *, sync_batchnorm: bool = False
    ) -> tuple[M, O]: ...
    def prepare(
        self,
        model: M,
        optimizer: OptimizerFactory[O] | None = None,
        *,
        sync_batchnorm: bool = False,
    ) -> M | tuple[M, O]:
        """Move the model in place, give it rank 0's weights, and keep the ranks in step.

        `optimizer` is a factory that takes the parameters, because moving or sharding a model can
        replace them. With `sync_batchnorm`, batch statistics span all ranks. After adding or
        replacing a layer, prepare the model again.
        """
        require_module(model)
        if optimizer is not None:
            require_factory(optimizer)
        self._replicas.prepare(model, sync_batchnorm=sync_batchnorm)
        if optimizer is None:
            return model
        return model, self._replicas.build_optimizer(model, optimizer)

    def prepare_loader(
        self, loader: Iterable[B], *, accumulate: int = 1, deal: bool = False
    ) -> PreparedLoader[B]:
        """This rank's share of the batches, on its device, in as many steps as every other rank.

        A ``DataLoader`` over an indexed data set is dealt among the ranks, unless it has a
        ``DistributedSampler``. Anything else is taken as this rank's own share; pass `deal` to
        deal out a list of batches instead. `accumulate` is the batches per optimizer step.
        """
        return PreparedLoader(loader, self._loaders, accumulate, deal)

    def to_device(self, batch: B) -> B:
        """The batch, in containers of the same types, on this device. The original is untouched."""
        return self._move(batch)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """A context for the forward pass, in the run's precision."""
        return self._autocast()

    def backward(self, loss: torch.Tensor, *, weight: float = 1.0) -> None:
        """Backpropagate ``loss * weight``, and average the gradients over the ranks."""
        self._replicas.backward(loss, weight)
        if self._mark_step:
            self._mark_step()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """A context in which gradients only add up locally. Put forward and backward inside."""
        return self._replicas.no_sync(model)

    def step(self, optimizer: Optimizer, *, max_norm: float | None = None) -> torch.Tensor | None:
        """Clip the gradients' total norm to `max_norm`, and step. It does not zero them.

        With `max_norm`, it returns the norm before clipping, on the device.
        """
        limit = None if max_norm is None else positive_number("max_norm", max_norm)
        norm = self._replicas.step(optimizer, limit)
        if self._mark_step:
            self._mark_step()
        return norm

    def device_stats(self) -> dict[str, float]:
        """The backend's figures for this device; empty if it has none."""
        return self._hooks.stats(self.device)

    @contextlib.contextmanager
    def fork_random(self) -> Iterator[None]:
        """A context whose random draws leave those that follow unchanged."""
        with self._randomness.forked():
            yield

    # Any, here and in `load`: a state holds whatever its owner put there.
    def state_dict(self, owner: Stateful) -> dict[str, Any]:
        """The whole state of a model or an optimizer, on the host, even if it is sharded."""
        state: dict[str, Any] = on_host(owner.state_dict())
        return state

    def save(self, path: str | os.PathLike[str], contents: Mapping[str, object]) -> None:
        """Write one file, all or nothing. If that fails, every rank raises `CheckpointError`.

        A value is an object with ``state_dict``, or plain data, of which rank 0's is kept. Each
        rank's random state and the loss scale are saved too.
        """
        self._checkpointer.save(path, contents)

    def load(
        self, path: str | os.PathLike[str], objects: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """Fill `objects` from a file, restore the random state, and return the file's other keys.

        If the file does not fit, every rank raises `CheckpointError` and nothing is changed.
        """
        return self._checkpointer.load(path, {} if objects is None else objects)
