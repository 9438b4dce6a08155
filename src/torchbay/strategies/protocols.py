"""What a strategy is: `Strategy`, the `StrategyRuntime` that it starts, and its optional hooks.

A strategy subclasses none of these. What it is given comes in frozen records, which may gain
fields in a later release.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

import attrs

from torchbay.core.contract import optional_for

if TYPE_CHECKING:
    import torch
    from torch import nn

    from torchbay.data.loader import LoaderHooks
    from torchbay.distributed.collectives import Collectives
    from torchbay.launch.config import LaunchConfig, Process
    from torchbay.protocols import Accelerator

R = TypeVar("R")


@attrs.frozen(kw_only=True)
class StrategyTarget:
    """What a strategy is asked to run on."""

    #: The backend.
    accelerator: Accelerator
    #: This machine's devices.
    devices: Sequence[torch.device]
    #: The number of devices on all machines.
    world_size: int
    #: ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``.
    precision: str


@attrs.frozen(kw_only=True)
class StrategyContext:
    """One worker, as a strategy sees it."""

    #: The run as a whole.
    target: StrategyTarget
    #: This worker's device.
    device: torch.device
    #: This worker's rank, and the collectives of `Worker`. On several ranks a strategy may also
    #: use ``torch.distributed``, whose default group exists by now.
    collectives: Collectives
    #: How many seconds a collective call may wait.
    timeout: float


@attrs.frozen
class BackwardPass:
    """One call of `Worker.backward`."""

    #: The loss, already weighted and scaled. The mean of its gradient over the ranks is that of
    #: one device.
    loss: torch.Tensor
    #: Whether the batch has the weight 0, as when this rank has run out of data. Drop its
    #: gradients: they may be NaN, and its branches should not count as used.
    is_filler: bool = False


@attrs.frozen
class OptimizerStep:
    """One step of an optimizer, through `Worker.step` or ``optimizer.step()``."""

    #: The optimizer.
    optimizer: torch.optim.Optimizer
    #: The prepared models whose parameters it holds, in the order in which they were prepared.
    models: Sequence[nn.Module]


@runtime_checkable
class StrategyRuntime(Protocol):
    """The part of a strategy that runs in one worker, and keeps that worker's models in sync."""

    @abstractmethod
    def prepare(self, model: nn.Module, /) -> None:
        """Set up a model in place. It is already on the device and has rank 0's weights.

        This is called again for a model that has gained parameters.
        """

    @abstractmethod
    def no_sync(self, model: nn.Module, /) -> AbstractContextManager[object]:
        """A context in which the model's gradients only need to accumulate locally."""

    @abstractmethod
    def backward(self, backward: BackwardPass, /) -> None:
        """Backpropagate the loss. A program may also call ``loss.backward()`` itself."""

    @abstractmethod
    def before_step(self, step: OptimizerStep, /) -> None:
        """Make the gradients ready. They are unscaled and clipped after this.

        It may be called twice for one step, where one optimizer steps another.
        """

    @abstractmethod
    def after_step(self, step: OptimizerStep, /) -> None:
        """Called once the optimizer has stepped, or loss scaling has skipped the step."""

    @abstractmethod
    def close(self) -> None:
        """Remove any hooks. This also runs after a failure, so it must make no collective call."""


@optional_for(StrategyRuntime)
@runtime_checkable
class SupportsPrepareInParts(Protocol):
    """Without it, a runtime gets a model that has already been moved to the device in full."""

    def prepare_in_parts(self, model: nn.Module, place: Callable[[nn.Module], None], /) -> None:
        """Shard a model that is still on the host or the meta device. ``prepare`` follows.

        ``place(part)`` moves that part to the device, and gives it rank 0's weights. It skips
        DTensors, and also meta tensors, which are allocated afterwards.
        """


@optional_for(StrategyRuntime)
@runtime_checkable
class SupportsPrepareOptimizer(Protocol):
    """Without it, a runtime first sees an optimizer at its first step."""

    def prepare_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer, /) -> None:
        """Set up the optimizer that `Worker.prepare` has built for the model, in place."""


@optional_for(StrategyRuntime)
@runtime_checkable
class SupportsStep(Protocol):
    """Without it, `Worker.step` unscales, clips and steps with torch's own functions."""

    def step(self, step: OptimizerStep, max_norm: float | None, /) -> torch.Tensor | None:
        """Clip and step. With `max_norm`, return the norm before clipping.

        A strategy whose runtime has this must refuse ``"16-mixed"``, whose loss is scaled.
        """


@runtime_checkable
class Strategy(Protocol):
    """A way for several devices to train one model. It holds settings, and must be picklable."""

    @abstractmethod
    def start(self, context: StrategyContext, /) -> StrategyRuntime:
        """Called once in each worker, when its device and process group are ready."""


@optional_for(Strategy)
@runtime_checkable
class SupportsCheckTarget(Protocol):
    """Without it, a strategy accepts any backend, precision and number of devices."""

    def check_target(self, target: StrategyTarget, /) -> None:
        """Raise `MisconfigurationException` to refuse a run, before any process is started."""


@optional_for(Strategy)
@runtime_checkable
class SupportsSharding(Protocol):
    """Without it, the Trainer may train the caller's own model object."""

    def shards_model(self, target: StrategyTarget, /) -> bool:
        """Whether preparing cannot be undone. The Trainer then copies the trained weights back."""


@optional_for(Strategy)
@runtime_checkable
class SupportsExplainError(Protocol):
    """Without it, an error in a worker is raised as it is."""

    def explain_error(self, error: Exception, /) -> str | None:
        """The cause and the remedy, if the strategy is why the program raised that error."""


@optional_for(Strategy)
@runtime_checkable
class SupportsLaunch(Protocol):
    """Without it, there is a process for each device, joined by ``torch.distributed``."""

    def launch(self, config: LaunchConfig, task: Callable[[Process], R], /) -> list[R]:
        """Call `task` once in each process, and return this machine's results by rank."""


@optional_for(Strategy)
@runtime_checkable
class SupportsLoaderHooks(Protocol):
    """Without it, a worker moves one batch at a time to its one device."""

    def loader_hooks(self, context: StrategyContext, /) -> LoaderHooks:
        """Called once in each worker, after ``start``."""
