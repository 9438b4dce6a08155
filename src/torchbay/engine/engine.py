"""`Engine`, and a run from its launch to its end, with the backend's hooks in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import torch

from torchbay.core.messages import describe_error
from torchbay.core.options import positive_number, whole_number
from torchbay.core.registry import Registry
from torchbay.engine.models import successors
from torchbay.engine.plan import Plan
from torchbay.engine.precision import (
    precision_name,
    require_before_set_up,
    require_claim,
    require_on_device,
)
from torchbay.engine.randomness import Randomness
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.launch.clusters import detect_cluster
from torchbay.launch.config import Process
from torchbay.launch.joining import place_in
from torchbay.launch.local import launch
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend
from torchbay.selection.device import set_up
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument
from torchbay.strategies.choice import StrategyArgument, choose_strategy
from torchbay.strategies.protocols import SupportsCheckTarget, SupportsExplainError, SupportsLaunch

P = ParamSpec("P")
R = TypeVar("R")

# About 30 years. torch counts a deadline in nanoseconds, in 64 bits.
_LONGEST_TIMEOUT = 10**9


class Engine:
    """Runs a function on one device or many. Creating one checks the options, and starts nothing.

    :param accelerator: As for `resolve`.
    :param devices: As for `resolve`. Under torchrun, srun or mpirun, this machine's devices.
    :param strategy: ``"auto"``, a name in `torchbay.strategies.registry` such as ``"ddp"`` or
        ``"fsdp"``, a `Spec`, or an instance.
    :param precision: ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``.
    :param seed: Seeds Python, NumPy and torch in each worker, and decides shuffled orders.
    :param timeout: How many seconds a collective call may wait.
    :param registry: Where names are looked up, in place of `torchbay.registry`.
    """

    def __init__(
        self,
        *,
        accelerator: AcceleratorArgument = "auto",
        devices: DevicesArgument = "auto",
        strategy: StrategyArgument = "auto",
        precision: str | int = "32-true",
        seed: int = 0,
        timeout: float = 1800,
        registry: Registry[Accelerator] | None = None,
    ) -> None:
        self._plan = make_plan(accelerator, devices, strategy, precision, seed, timeout, registry)

    @property
    def accelerator(self) -> Accelerator:
        """The backend."""
        return self._plan.placement.accelerator

    @property
    def parallel_devices(self) -> list[object]:
        """This machine's devices, as the backend gave them."""
        return list(self._plan.placement.parallel_devices)

    @property
    def num_devices(self) -> int:
        """How many devices this machine uses."""
        return len(self._plan.placement.parallel_devices)

    def spawn(
        self, function: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call ``function(worker, *args, **kwargs)`` in each worker, and return results by rank.

        This process is rank 0. In a cluster job it is one rank, and the list has one item. On
        several devices of one machine, the other ranks get pickled copies of the function and its
        arguments, and any rank's failure becomes a `WorkerError`.
        """
        given: object = function
        if not callable(given):
            raise ContractError(
                f"spawn({given!r}): the first argument must be a function that takes a Worker. "
                "Pass the function itself, and its other arguments after it."
            )
        return run(self._plan, lambda worker: function(worker, *args, **kwargs))


def make_plan(
    accelerator: AcceleratorArgument,
    devices: DevicesArgument,
    strategy: StrategyArgument,
    precision: str | int,
    seed: int,
    timeout: float,
    registry: Registry[Accelerator] | None,
) -> Plan:
    precision = precision_name(precision)
    timeout = positive_number("timeout", timeout, most=_LONGEST_TIMEOUT)
    seed = whole_number("seed", seed, least=0, most=2**64 - 1)
    cluster = detect_cluster()
    placement = place_in(cluster, accelerator, devices, registry)
    backend = Backend(placement.name, placement.accelerator)
    size = cluster.size if cluster else len(placement.parallel_devices)
    chosen = choose_strategy(strategy, backend, size).strategy
    require_claim(backend, precision)
    return Plan(placement, backend, chosen, precision, seed, timeout, cluster)


def run(plan: Plan, job: Callable[[Worker], R]) -> list[R]:
    """Run `job` in each worker, or refuse before starting any."""
    require_before_set_up(plan.backend, plan.devices[0].type, plan.precision)
    strategy: object = plan.strategy
    if isinstance(strategy, SupportsCheckTarget):
        strategy.check_target(plan.target)
    launcher = strategy.launch if isinstance(strategy, SupportsLaunch) else launch
    return launcher(plan.launch_config, functools.partial(_run_worker, plan, job))


def _run_worker(plan: Plan, job: Callable[[Worker], R], process: Process) -> R:
    device = process.device
    with contextlib.ExitStack() as cleanups:
        try:
            # Lightning's CPU backend, for one, leaves torch's thread count changed.
            cleanups.callback(torch.set_num_threads, torch.get_num_threads())
            cleanups.callback(successors.clear)
            own = cleanups.enter_context(set_up(plan.backend.hooks, device))
            require_on_device(plan.backend, device, plan.precision)
            group = process.connect()
            cleanups.callback(group.close)
            randomness = Randomness(plan.seed, group.rank, own)
            cleanups.enter_context(randomness.forked())
            randomness.start()
            with _explained(plan.strategy):
                result = job(Worker(plan, own, group, randomness, cleanups))
            own.synchronize()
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
