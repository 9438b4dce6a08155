"""What a strategy is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch
from torch import nn

from torchbay.distributed.groups import Group
from torchbay.errors import MisconfigurationException

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan
    from torchbay.engine.worker import Worker

R = TypeVar("R")


class ProcessInUseError(MisconfigurationException):
    """A run that would work in a new process cannot follow the earlier runs of this one."""


class Replica(Protocol):
    """Keeps one model in step with its copies on the other ranks."""

    def no_sync(self) -> AbstractContextManager[object]: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Make sure that the gradients are averaged. It may be called twice for one step."""

    def after_step(self) -> None: ...

    def release(self) -> None:
        """Take the hooks off the model, as the run ends."""


class Strategy(Protocol):
    def launch(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        """Run `job` in each worker, or refuse before starting any."""

    def replicate(self, model: nn.Module, device: torch.device, group: Group) -> Replica | None:
        """Tie a model that is on its device to the other ranks, if there are any."""
