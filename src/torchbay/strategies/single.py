"""One device, in the calling process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from torchbay.distributed.groups import Group
from torchbay.engine.lifecycle import run_worker

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan
    from torchbay.engine.worker import Worker

R = TypeVar("R")


class Single:
    def launch(self, plan: Plan, job: Callable[[Worker], R]) -> list[R]:
        return [run_worker(plan, job, plan.devices[0])]

    def replicate(self, model: torch.nn.Module, device: torch.device, group: Group) -> None:
        """There are no other copies."""
