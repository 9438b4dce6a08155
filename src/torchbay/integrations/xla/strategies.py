"""XLA's own two ways to use several devices."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from torchbay.data.loader import LoaderHooks
from torchbay.distributed.trees import leaves
from torchbay.integrations.xla.processes import keeping_seed, launch_processes, launch_spmd
from torchbay.launch.config import LaunchConfig, Process
from torchbay.strategies.protocols import OptimizerStep, StrategyContext, StrategyRuntime
from torchbay.strategies.single import SingleRuntime

R = TypeVar("R")
B = TypeVar("B")


@attrs.frozen
class XlaSPMD:
    """One process shards each batch across the devices, and XLA's compiler partitions the step.

    One batch for each device is concatenated, and the result is sharded. If this process has
    computed without SPMD, the run moves to a new one on the CPU runtime, and is refused on chips.
    """

    def launch(self, config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
        return launch_spmd(config, task)

    def start(self, context: StrategyContext) -> StrategyRuntime:
        return SingleRuntime()  # What is not marked as split is on every device.

    def loader_hooks(self, context: StrategyContext) -> LoaderHooks:
        if (count := len(context.target.devices)) == 1:
            return LoaderHooks()
        import torch_xla.distributed.spmd as xs

        mesh = xs.Mesh(list(range(count)), (count,), ("data",))

        def split(batch: object) -> None:
            for leaf in leaves(batch):
                if isinstance(leaf, Tensor) and leaf.ndim and not leaf.is_cpu:
                    xs.mark_sharding(leaf, mesh, ("data", *[None] * (leaf.ndim - 1)))

        return LoaderHooks(count, split)


@attrs.frozen
class XlaDDP:
    """One process for each device, with XLA's own collectives.

    XLA's parallel loader prefetches a map-style ``DataLoader`` that has a length and loader
    workers, unless there is a ``batch_weight``.
    """

    def launch(self, config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
        return launch_processes(config, task)

    def start(self, context: StrategyContext) -> StrategyRuntime:
        return _XlaRuntime()

    def loader_hooks(self, context: StrategyContext) -> LoaderHooks:
        return LoaderHooks(prefetch=functools.partial(_prefetched, context.device))


class _XlaRuntime(SingleRuntime):
    """Gradients are averaged only before a step."""

    def before_step(self, step: OptimizerStep) -> None:
        import torch_xla.core.xla_model as xm

        xm.reduce_gradients(step.optimizer)

    def after_step(self, step: OptimizerStep) -> None:
        import torch_xla.core.xla_model as xm

        if buffers := [each for model in step.models for each in model.buffers()]:
            xm.collective_broadcast(buffers)


def _prefetched(device: torch.device, loader: Iterable[B]) -> Iterator[B]:
    """XLA's parallel loader, which by itself takes an error or ``None`` for the end."""
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    errors: list[Exception] = []

    def boxed() -> Iterator[list[B]]:
        try:
            yield from ([batch] for batch in loader)
        except Exception as error:  # noqa: BLE001 - raised below, in the worker's own thread
            errors.append(error)

    boxes = iter(MpDeviceLoader(boxed(), device))
    while True:
        with keeping_seed():
            box = next(boxes, None)
        if box is None:
            break
        yield box[0]
    if errors:
        raise errors[0]
