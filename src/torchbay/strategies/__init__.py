"""The strategies for training on several devices, and the Protocols for writing your own."""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from torchbay.data.loader import LoaderHooks
    from torchbay.distributed.collectives import Collectives
    from torchbay.distributed.groups import Group
    from torchbay.launch.config import LaunchConfig, Process
    from torchbay.strategies.ddp import DDP
    from torchbay.strategies.deepspeed import DeepSpeed
    from torchbay.strategies.fsdp import FSDP
    from torchbay.strategies.single import Single
    from torchbay.strategies.xla import XlaDDP, XlaSPMD
else:
    # These need torch, so they load on first use.
    _LAZY = {
        "Collectives": "distributed.collectives",
        "DDP": "strategies.ddp",
        "DeepSpeed": "strategies.deepspeed",
        "FSDP": "strategies.fsdp",
        "Group": "distributed.groups",
        "LaunchConfig": "launch.config",
        "LoaderHooks": "data.loader",
        "Process": "launch.config",
        "Single": "strategies.single",
        "XlaDDP": "strategies.xla",
        "XlaSPMD": "strategies.xla",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'torchbay.strategies' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchbay.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
