"""The strategies for training on several devices, and the Protocols for writing your own."""

from torchbay.core.exports import lazy_exports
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

# Found by name on first use, as the registry finds them. __init__.pyi has their types.
_LAZY = {
    "Collectives": "distributed.collectives",
    "DDP": "strategies.ddp",
    "DeepSpeed": "integrations.deepspeed.strategy",
    "FSDP": "strategies.fsdp",
    "Group": "distributed.groups",
    "LaunchConfig": "launch.config",
    "LoaderHooks": "data.loader",
    "Process": "launch.config",
    "Single": "strategies.single",
    "XlaDDP": "integrations.xla.strategies",
    "XlaSPMD": "integrations.xla.strategies",
}

__getattr__, __dir__ = lazy_exports(__name__, _LAZY)
