"""The Trainer's options and the arguments of its calls, as records."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, Literal, SupportsFloat, TypeAlias, TypeVar

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.core.messages import short_repr
from torchbay.core.options import whole_number
from torchbay.data.weights import BatchWeight
from torchbay.engine.optimizers import OptimizerFactory
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.trainer.callbacks.events import Callback
from torchbay.trainer.paths import checked_path

R = TypeVar("R")

Loader: TypeAlias = Iterable[object] | Callable[[Worker], Iterable[object]]
# Any, here and below: the Trainer's signatures have checked the model's type and the optimizer's,
# and a DataLoader does not know the type of its batches.
Step: TypeAlias = Callable[[Any, Any], object]
ComputeMetrics: TypeAlias = Callable[[Any], Mapping[str, SupportsFloat]]


@attrs.frozen(kw_only=True)
class Settings:
    max_epochs: int | None
    max_steps: int | None
    accumulate: int
    max_norm: float | None
    sync_batchnorm: bool
    validate_every: int | None
    limit_val_batches: int | None
    shard: bool | None
    #: For validation, `evaluate` and `predict`.
    val_shard: bool | None
    checkpoint: Path | None
    checkpoint_every: int | None
    sharded_checkpoints: bool
    callbacks: tuple[Callback, ...]
    progress: bool

    def __attrs_post_init__(self) -> None:
        if self.checkpoint_every and not self.checkpoint:
            raise MisconfigurationException(
                f"checkpoint_every={self.checkpoint_every} needs a folder to write to. "
                "Pass checkpoint_dir too."
            )

    @property
    def epoch_limit(self) -> float:
        return self.max_epochs or (math.inf if self.max_steps else 1)

    @property
    def step_limit(self) -> float:
        return self.max_steps or math.inf


@attrs.define
class Length:
    """How many optimizer steps a fit has."""

    _settings: Settings
    _loader: Sized
    #: What the script has been told, unless ``max_steps`` alone makes that true.
    promised: int | None = None

    @property
    def of_epoch(self) -> int | None:
        try:
            return -(-len(self._loader) // self._settings.accumulate)
        except TypeError:  # A loader of unknown length.
            return None

    @property
    def total(self) -> int | None:
        """The step at which a limit ends the fit; ``None`` if that is not known."""
        settings, steps = self._settings, self.of_epoch
        if steps is None:
            return settings.max_steps
        return int(min(settings.step_limit, steps * settings.epoch_limit)) if steps else 0

    def promise(self) -> int:
        if (total := self.total) is None:
            raise MisconfigurationException(
                "total_steps is not known, because the training loader has no length. Pass "
                "max_steps to the Trainer."
            )
        self.promised = total if self._settings.epoch_limit < math.inf else None
        return total


@attrs.frozen(kw_only=True)
class Pass:
    """A loader, and what to do with each of its batches."""

    #: Only validation may have several, which `named_passes` takes apart.
    loader: Loader
    step: Step
    batch_weight: BatchWeight | None = None
    compute_metrics: ComputeMetrics | None = None


@attrs.frozen(kw_only=True)
class Recipe:
    """The arguments of one call of `Trainer.fit`, except the model."""

    training: Pass
    validation: Pass | None
    optimizer: OptimizerFactory[Optimizer]
    scheduler: Callable[[Any], LRScheduler] | None
    scheduler_interval: Literal["step", "epoch"]
    monitor: str
    initialize: Callable[[Any], object] | None
    #: ``True`` stands for ``last.pt``, if there is one.
    resume: bool | Path


def named_passes(validation: Pass) -> dict[str, Pass]:
    """A pass for each validation loader, under the prefix of its metrics."""
    loaders: object = validation.loader
    if not isinstance(loaders, Mapping):
        return {"val/": validation}
    if not loaders or not all(isinstance(name, str) and name for name in loaders):
        raise ContractError(
            f"val_loader has the names {short_repr(list(loaders))}, but it needs one or more, each "
            "a non-empty string, as in {'news': a, 'web': b}."
        )
    return {f"val/{name}/": attrs.evolve(validation, loader=each) for name, each in loaders.items()}


def optional(check: Callable[[str, object], R], name: str, value: object) -> R | None:
    return None if value is None else check(name, value)


def count(name: str, value: object) -> int:
    return whole_number(name, whole_number(name, value), most=sys.maxsize)


def last_checkpoint(name: str, folder: object) -> Path:
    return checked_path(name, folder) / "last.pt"
