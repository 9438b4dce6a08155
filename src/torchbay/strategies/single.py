"""One device, with nothing to share."""

import contextlib

import attrs
from torch import nn

from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    StrategyContext,
    StrategyRuntime,
    StrategyTarget,
)


@attrs.frozen
class Single:
    """One device, in the calling process."""

    def check_target(self, target: StrategyTarget) -> None:
        if target.world_size > 1:
            raise MisconfigurationException(
                f"strategy='single' cannot run on {target.world_size} devices. Use 'auto'."
            )

    def start(self, context: StrategyContext) -> StrategyRuntime:
        return SingleRuntime()


class SingleRuntime:
    """Plain PyTorch. The built-in runtimes add what they need to it."""

    def prepare(self, model: nn.Module) -> None:
        pass

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def backward(self, backward: BackwardPass) -> None:
        backward.loss.backward()  # type: ignore[no-untyped-call]  # torch leaves it unannotated

    def before_step(self, step: OptimizerStep) -> None:
        pass

    def after_step(self, step: OptimizerStep) -> None:
        pass

    def close(self) -> None:
        pass
