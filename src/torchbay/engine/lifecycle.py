"""One worker's life, with the backend's hooks in their order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from torchbay.accelerators.device_modules import select
from torchbay.data.loader import LoaderHooks
from torchbay.distributed.groups import Group, SingleProcessGroup
from torchbay.engine.precision import require_autocast
from torchbay.engine.randomness import Randomness
from torchbay.engine.worker import Worker

if TYPE_CHECKING:
    from torchbay.engine.plan import Plan

R = TypeVar("R")


def run_worker(
    plan: Plan,
    job: Callable[[Worker], R],
    device: torch.device,
    connect: Callable[[], Group] = SingleProcessGroup,
    *,
    feed: LoaderHooks | None = None,
    on_failure: Callable[[BaseException], None] | None = None,
) -> R:
    """Run `job` in this process. `on_failure` hears of an error before any peer can notice it."""
    hooks = plan.backend.hooks
    with contextlib.ExitStack() as cleanups:
        try:
            if hooks.teardown:
                cleanups.callback(hooks.teardown)
            # Lightning's CPU backend, for one, leaves torch's thread count changed.
            cleanups.callback(torch.set_num_threads, torch.get_num_threads())
            (hooks.setup_environment or select)(device)
            require_autocast(device.type, plan.precision)
            group = connect()
            cleanups.callback(group.close)
            randomness = Randomness(plan.seed, group.rank, device, hooks)
            cleanups.enter_context(randomness.forked())
            randomness.start()
            result = job(Worker(plan, device, group, randomness, feed or LoaderHooks(), cleanups))
            if hooks.synchronize:
                hooks.synchronize(device)
        except BaseException as error:
            if on_failure:
                on_failure(error)
            raise
    return result
