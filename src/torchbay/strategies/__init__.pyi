import torchbay.integrations.deepspeed  # noqa: F401 - mypy 1.15's daemon drops a parent package
from torchbay.data.loader import LoaderHooks
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import Group
from torchbay.integrations.deepspeed.strategy import DeepSpeed
from torchbay.integrations.xla.strategies import XlaDDP, XlaSPMD
from torchbay.launch.config import LaunchConfig, Process
from torchbay.strategies.ddp import DDP
from torchbay.strategies.fsdp import FSDP
from torchbay.strategies.protocols import (
    BackwardPass,
    OptimizerStep,
    Strategy,
    StrategyContext,
    StrategyRuntime,
    StrategyTarget,
    SupportsCheckTarget,
    SupportsExplainError,
    SupportsLaunch,
    SupportsLoaderHooks,
    SupportsPrepareInParts,
    SupportsPrepareOptimizer,
    SupportsSharding,
    SupportsStep,
)
from torchbay.strategies.single import Single
from torchbay.strategies.table import registry

__all__ = [
    "DDP",
    "FSDP",
    "BackwardPass",
    "Collectives",
    "DeepSpeed",
    "Group",
    "LaunchConfig",
    "LoaderHooks",
    "OptimizerStep",
    "Process",
    "Single",
    "Strategy",
    "StrategyContext",
    "StrategyRuntime",
    "StrategyTarget",
    "SupportsCheckTarget",
    "SupportsExplainError",
    "SupportsLaunch",
    "SupportsLoaderHooks",
    "SupportsPrepareInParts",
    "SupportsPrepareOptimizer",
    "SupportsSharding",
    "SupportsStep",
    "XlaDDP",
    "XlaSPMD",
    "registry",
]
