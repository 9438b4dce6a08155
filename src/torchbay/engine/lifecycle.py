"""A run from its launch to its end, with the backend's hooks in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from torchbay.accelerators.device_modules import select
from torchbay.core.messages import describe_error
from torchbay.engine.plan import Plan
from torchbay.engine.precision import require_autocast, require_claim
from torchbay.engine.randomness import Randomness
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.config import Process
from torchbay.launch.local import launch
from torchbay.strategies.protocols import SupportsCheckTarget, SupportsExplainError, SupportsLaunch

R = TypeVar("R")


def run(plan: Plan, job: Callable[[Worker], R]) -> list[R]:
    """Run `job` in each worker, or refuse before starting any."""
    # A backend with claims has been asked, and its device may not exist before set-up.
    if plan.backend.hooks.supported_precisions is None:
        require_autocast(plan.devices[0].type, plan.precision)
    strategy: object = plan.strategy
    if isinstance(strategy, SupportsCheckTarget):
        strategy.check_target(plan.target)
    launcher = strategy.launch if isinstance(strategy, SupportsLaunch) else launch
    return launcher(plan.launch_config, functools.partial(_run_worker, plan, job))


def _run_worker(plan: Plan, job: Callable[[Worker], R], process: Process) -> R:
    hooks, device = plan.backend.hooks, process.device
    with contextlib.ExitStack() as cleanups:
        try:
            if hooks.teardown:
                cleanups.callback(hooks.teardown)
            # Lightning's CPU backend, for one, leaves torch's thread count changed.
            cleanups.callback(torch.set_num_threads, torch.get_num_threads())
            (hooks.setup_environment or select)(device)
            require_claim(plan.backend, plan.precision)  # Now it can ask this very device.
            require_autocast(device.type, plan.precision)
            group = process.connect()
            cleanups.callback(group.close)
            randomness = Randomness(plan.seed, group.rank, device, hooks)
            cleanups.enter_context(randomness.forked())
            randomness.start()
            with _explained(plan.strategy):
                result = job(Worker(plan, device, group, randomness, cleanups))
            if hooks.synchronize:
                hooks.synchronize(device)
        except BaseException as error:
            if process.on_failure:
                process.on_failure(error)
            raise
    return result


@contextlib.contextmanager
def _explained(strategy: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(strategy, SupportsExplainError) and (hint := strategy.explain_error(error)):
            raise MisconfigurationException(
                f"{hint} The error was {describe_error(error)}"
            ) from error
        raise
