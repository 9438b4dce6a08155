"""DeepSpeed in one worker."""

import contextlib

from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.errors import MisconfigurationException
from torchbay.integrations.deepspeed.zero.engine import ensure_process_group
from torchbay.integrations.deepspeed.zero.optimizer import ZeroOptimizer
from torchbay.strategies.buffers import BufferSync
from torchbay.strategies.protocols import BackwardPass, OptimizerStep, StrategyContext
from torchbay.strategies.single import SingleRuntime

_ONE_OPTIMIZER = (
    "strategy='deepspeed' trains one model with the one optimizer that "
    "worker.prepare(model, optimizer) builds. Otherwise, use strategy='ddp' or 'fsdp'."
)


class ZeroRuntime(SingleRuntime):
    """A model with no optimizer stays whole. `no_sync` does nothing: ZeRO decides when to send."""

    def __init__(self, context: StrategyContext, stage: int, offload: bool) -> None:
        self._context, self._stage, self._offload = context, stage, offload
        self._zero: ZeroOptimizer | None = None
        self._cleanups = contextlib.ExitStack()

    def prepare(self, model: nn.Module) -> None:
        if self._zero and model is self._zero.model:
            raise MisconfigurationException(
                f"The {type(model).__name__} gained parameters after prepare, which "
                "strategy='deepspeed' cannot train. Build the whole model first."
            )

    def prepare_optimizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        if self._zero:
            raise MisconfigurationException(_ONE_OPTIMIZER)
        context = self._context
        ensure_process_group(context, self._cleanups)
        zero = ZeroOptimizer(context, model, optimizer, self._stage, self._offload, self._cleanups)
        zero.take_over_step(after=BufferSync(model, context.collectives))
        self._zero = zero

    def backward(self, backward: BackwardPass) -> None:
        if self._zero is None:
            raise MisconfigurationException(_ONE_OPTIMIZER)
        self._zero.backward(backward)

    def before_step(self, step: OptimizerStep) -> None:
        self._owner_of(step)

    def step(self, step: OptimizerStep, max_norm: float | None) -> Tensor | None:
        zero = self._owner_of(step)
        zero.max_norm = max_norm
        step.optimizer.step()
        return None if max_norm is None else zero.gradient_norm.to(self._context.device)

    def close(self) -> None:
        self._cleanups.close()

    def _owner_of(self, step: OptimizerStep) -> ZeroOptimizer:
        if self._zero is None or step.optimizer is not self._zero.optimizer:
            raise MisconfigurationException(_ONE_OPTIMIZER)
        return self._zero
