"""The settings of the ``deepspeed`` strategy."""

import importlib.metadata
from typing import Literal

import attrs

from torchbay.core.messages import short_repr
from torchbay.core.options import flag
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import StrategyContext, StrategyRuntime, StrategyTarget
from torchbay.strategies.single import SingleRuntime

# Its optimizer state is read from attributes that another minor version may move.
_RELEASE = "0.20."
_SIGNS_OF_STAGE_3 = ("cannot pickle 'torch._C._distributed_c10d", "must be a matrix")


@attrs.frozen(kw_only=True)
class DeepSpeed:
    """DeepSpeed's ZeRO, for one model with one optimizer. It needs the extra ``deepspeed``."""

    #: Stage 1 shards the optimizer state, stage 2 also the gradients, and 3 also the parameters.
    stage: Literal[1, 2, 3] = 2
    #: Whether the optimizer's state is kept on the host, where the optimizer then steps.
    offload: bool = False

    def __attrs_post_init__(self) -> None:
        flag("offload", self.offload)
        stage: object = self.stage
        if type(stage) is not int or stage not in (1, 2, 3):
            raise MisconfigurationException(
                f"stage={short_repr(self.stage)} is not a stage of ZeRO. Pass 1, 2 or 3."
            )

    def check_target(self, target: StrategyTarget) -> None:
        found = next(iter(importlib.metadata.distributions(name="deepspeed")), None)
        if found is None or not found.version.startswith(_RELEASE):
            raise MisconfigurationException(
                f"strategy='deepspeed' needs DeepSpeed {_RELEASE}*, but "
                f"{found.version if found else 'none'} is installed. Install torchbay's "
                "'deepspeed' extra."
            )
        if target.precision == "16-mixed" and self.shards_model(target):
            raise MisconfigurationException(
                "strategy='deepspeed' cannot scale the loss for precision='16-mixed'. Use "
                "'bf16-mixed', or strategy='fsdp'."
            )

    def shards_model(self, target: StrategyTarget) -> bool:
        return target.world_size > 1 or self.offload

    def explain_error(self, error: Exception) -> str | None:
        is_known = any(sign in str(error) for sign in _SIGNS_OF_STAGE_3)
        if self.stage == 3 and (is_known or (isinstance(error, AssertionError) and not error.args)):
            return (
                "DeepSpeed(stage=3) may be the cause. At that stage you cannot copy the model, use "
                "a gradient penalty, or run a block twice under reentrant checkpointing. Use "
                "stage=2 for those, or worker.state_dict(model) for a copy of the weights."
            )
        return None

    def start(self, context: StrategyContext) -> StrategyRuntime:
        if not self.shards_model(context.target):
            return SingleRuntime()
        from torchbay.integrations.deepspeed.zero.runtime import ZeroRuntime

        return ZeroRuntime(context, self.stage, self.offload)
