"""A typed plugin library for PyTorch hardware."""

import importlib
from typing import TYPE_CHECKING

from torchbay.accelerators import call_register_accelerators, registry
from torchbay.core.entry import Entry
from torchbay.core.registry import Registry
from torchbay.core.required import REQUIRED
from torchbay.core.spec import Spec
from torchbay.errors import (
    CheckpointError,
    ContractError,
    MisconfigurationException,
    TorchbayError,
    UnknownNameError,
    WorkerError,
)
from torchbay.protocols import Accelerator, Devices
from torchbay.selection.placement import Placement, resolve

__all__ = [
    "REQUIRED",
    "Accelerator",
    "AcceleratorRegistry",
    "CSVLogger",
    "CheckpointError",
    "ContractError",
    "Devices",
    "EarlyStopping",
    "Engine",
    "Entry",
    "Event",
    "KeepCheckpoints",
    "MisconfigurationException",
    "OnEpochEnd",
    "OnFitEnd",
    "OnFitStart",
    "OnStepEnd",
    "OnValidationEnd",
    "Placement",
    "PreparedLoader",
    "Registry",
    "Spec",
    "TensorBoardLogger",
    "TorchbayError",
    "Trainer",
    "UnknownNameError",
    "Worker",
    "WorkerError",
    "call_register_accelerators",
    "registry",
    "resolve",
]

#: Lightning's name for `registry`.
AcceleratorRegistry = registry

if TYPE_CHECKING:
    from torchbay.data.loader import PreparedLoader
    from torchbay.engine.engine import Engine
    from torchbay.engine.worker import Worker
    from torchbay.trainer.csv_logger import CSVLogger
    from torchbay.trainer.early_stopping import EarlyStopping
    from torchbay.trainer.events import (
        Event,
        OnEpochEnd,
        OnFitEnd,
        OnFitStart,
        OnStepEnd,
        OnValidationEnd,
    )
    from torchbay.trainer.keep_checkpoints import KeepCheckpoints
    from torchbay.trainer.tensorboard_logger import TensorBoardLogger
    from torchbay.trainer.trainer import Trainer
else:
    # These need torch, so they load on first use. Type checkers must not see `__getattr__`,
    # or they would accept any misspelt name.
    _LAZY = {
        "CSVLogger": "trainer.csv_logger",
        "EarlyStopping": "trainer.early_stopping",
        "Engine": "engine.engine",
        "Event": "trainer.events",
        "KeepCheckpoints": "trainer.keep_checkpoints",
        "OnEpochEnd": "trainer.events",
        "OnFitEnd": "trainer.events",
        "OnFitStart": "trainer.events",
        "OnStepEnd": "trainer.events",
        "OnValidationEnd": "trainer.events",
        "PreparedLoader": "data.loader",
        "TensorBoardLogger": "trainer.tensorboard_logger",
        "Trainer": "trainer.trainer",
        "Worker": "engine.worker",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'torchbay' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchbay.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
