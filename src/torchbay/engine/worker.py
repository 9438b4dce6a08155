"""`Worker`: one rank's view of a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from torchbay.checkpoint.checkpointer import Checkpointer
from torchbay.checkpoint.states import Stateful, on_host
from torchbay.core.options import positive_number
from torchbay.data.batches import mover
from torchbay.data.loader import LoaderContext, LoaderHooks, PreparedLoader
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group
from torchbay.engine.batchnorm import synced_batchnorm
from torchbay.engine.models import move_model, require_module
from torchbay.engine.optimizers import OptimizerFactory, build_optimizer, require_factory
from torchbay.engine.precision import LossScaler, autocaster
from torchbay.engine.randomness import Randomness
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import Replica

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan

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
        feed: LoaderHooks,
        cleanups: contextlib.ExitStack,
    ) -> None:
        super().__init__(device, group)
        self._strategy, self._hooks, self._cleanups = plan.strategy, plan.backend.hooks, cleanups
        self._randomness = randomness
        self._mark_step = self._hooks.mark_step
        self._autocast = autocaster(device.type, plan.precision)
        self._scaler = LossScaler(device.type) if plan.precision == "16-mixed" else None
        self._replicas: dict[nn.Module, Replica] = {}
        self._checkpoints = Checkpointer(self, randomness, self._scaler)
        pinned = bool(self._hooks.pinned_transfers and self._hooks.pinned_transfers())
        self._move = mover(device, pinned=pinned)
        self._loaders = LoaderContext(
            self, plan.seed, randomness, feed, self._move, self._mark_step, pinned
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
        replace them. With `sync_batchnorm`, batch statistics span all ranks.
        """
        require_module(model)
        if optimizer is not None:
            require_factory(optimizer)
        if model not in self._replicas:
            move_model(model, self.device)
            if replica := self._strategy.replicate(model, self.device, self._group):
                self._replicas[model] = replica
                self._cleanups.callback(replica.release)
            if sync_batchnorm and self.world_size > 1:
                syncing = synced_batchnorm(model, self._group, lambda: self._loaders.is_filler)
                self._cleanups.enter_context(syncing)
        if optimizer is None:
            return model
        built = build_optimizer(optimizer, model, is_shared=self.world_size > 1)
        if replica := self._replicas.get(model):
            # For those who call optimizer.step() themselves.
            hook = built.register_step_pre_hook(lambda *_: replica.before_step(built))
            self._cleanups.callback(hook.remove)
        return model, built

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
        if weight != 1.0:
            loss = loss * weight
        if self._scaler:
            loss = self._scaler.scale(loss)
        loss.backward()  # type: ignore[no-untyped-call]  # torch leaves it unannotated
        for replica in self._replicas.values():
            replica.after_backward()
        if self._mark_step:
            self._mark_step()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """A context in which gradients only add up locally. Put forward and backward inside."""
        if replica := self._replicas.get(model):
            return replica.no_sync()
        if self.world_size > 1:
            raise MisconfigurationException(
                f"no_sync got a {type(model).__name__} that this worker has not prepared. "
                "Pass the model that prepare returned."
            )
        return contextlib.nullcontext()

    def step(self, optimizer: Optimizer, *, max_norm: float | None = None) -> None:
        """Clip the gradients' total norm to `max_norm`, and step. It does not zero them."""
        for replica in self._replicas.values():
            replica.before_step(optimizer)
        if max_norm is not None:
            self._clip(optimizer, positive_number("max_norm", max_norm))
        if self._scaler:
            self._scaler.step(optimizer)
        else:
            optimizer.step()
        for replica in self._replicas.values():
            replica.after_step()
        if self._mark_step:
            self._mark_step()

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
        self._checkpoints.save(path, contents)

    def load(
        self, path: str | os.PathLike[str], objects: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """Fill `objects` from a file, restore the random state, and return the file's other keys.

        If the file does not fit, every rank raises `CheckpointError` and nothing is changed.
        """
        return self._checkpoints.load(path, {} if objects is None else objects)

    def _clip(self, optimizer: Optimizer, max_norm: float) -> None:
        if self._scaler:
            self._scaler.unscale(optimizer)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        nn.utils.clip_grad_norm_(parameters, max_norm)
