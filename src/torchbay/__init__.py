"""A typed plugin library for PyTorch hardware."""

from typing import TYPE_CHECKING

from torchbay.accelerators import call_register_accelerators, registry
from torchbay.accelerators.vendor import VendorDevice
from torchbay.core.entry import Entry
from torchbay.core.exports import lazy_exports
from torchbay.core.registry import Registry
from torchbay.core.signatures import REQUIRED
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
    "Parameters",
    "Placement",
    "PreparedLoader",
    "Registry",
    "Spec",
    "TensorBoardLogger",
    "TorchbayError",
    "Trainer",
    "UnknownNameError",
    "VendorDevice",
    "WeightedBatch",
    "Worker",
    "WorkerError",
    "call_register_accelerators",
    "rank_zero_only",
    "registry",
    "resolve",
]

#: Lightning's name for `registry`.
AcceleratorRegistry = registry

if TYPE_CHECKING:
    from torchbay.data.loader import PreparedLoader
    from torchbay.data.weights import WeightedBatch
    from torchbay.engine.engine import Engine
    from torchbay.engine.optimizers import Parameters
    from torchbay.engine.worker import Worker
    from torchbay.trainer.callbacks.csv_logger import CSVLogger
    from torchbay.trainer.callbacks.early_stopping import EarlyStopping
    from torchbay.trainer.callbacks.events import (
        Event,
        OnEpochEnd,
        OnFitEnd,
        OnFitStart,
        OnStepEnd,
        OnValidationEnd,
    )
    from torchbay.trainer.callbacks.keep_checkpoints import KeepCheckpoints
    from torchbay.trainer.callbacks.rank_zero import rank_zero_only
    from torchbay.trainer.callbacks.tensorboard_logger import TensorBoardLogger
    from torchbay.trainer.trainer import Trainer
else:
    _LAZY = {
        "CSVLogger": "trainer.callbacks.csv_logger",
        "EarlyStopping": "trainer.callbacks.early_stopping",
        "Engine": "engine.engine",
        "Event": "trainer.callbacks.events",
        "KeepCheckpoints": "trainer.callbacks.keep_checkpoints",
        "OnEpochEnd": "trainer.callbacks.events",
        "OnFitEnd": "trainer.callbacks.events",
        "OnFitStart": "trainer.callbacks.events",
        "OnStepEnd": "trainer.callbacks.events",
        "OnValidationEnd": "trainer.callbacks.events",
        "Parameters": "engine.optimizers",
        "WeightedBatch": "data.weights",
        "PreparedLoader": "data.loader",
        "TensorBoardLogger": "trainer.callbacks.tensorboard_logger",
        "Trainer": "trainer.trainer",
        "Worker": "engine.worker",
        "rank_zero_only": "trainer.callbacks.rank_zero",
    }
    __getattr__, __dir__ = lazy_exports(__name__, _LAZY)
