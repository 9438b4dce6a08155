"""`Engine`: a plan for running a function on one device or many."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from torchbay.core.registry import Registry
from torchbay.engine.lifecycle import run
from torchbay.engine.plan import Plan
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument
from torchbay.strategies.choice import StrategyArgument

P = ParamSpec("P")
R = TypeVar("R")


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
        self._plan = Plan.of(
            accelerator=accelerator,
            devices=devices,
            strategy=strategy,
            precision=precision,
            seed=seed,
            timeout=timeout,
            registry=registry,
        )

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

        One device runs in this process, and so does each rank of a cluster job: the list then
        has one item. Otherwise the function, its arguments and its result are pickled by value,
        and a worker's failure becomes a `WorkerError`.
        """
        given: object = function
        if not callable(given):
            raise ContractError(
                f"spawn({given!r}): the first argument must be a function that takes a Worker. "
                "Pass the function itself, and its other arguments after it."
            )
        return run(self._plan, lambda worker: function(worker, *args, **kwargs))
