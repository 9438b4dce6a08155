"""When a learning rate scheduler steps."""

import warnings
from collections.abc import Mapping

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchbay.core.messages import short_repr
from torchbay.errors import ContractError
from torchbay.trainer.callbacks.monitor import is_from_training, monitored_value
from torchbay.trainer.settings import Recipe


class Schedule:
    """Steps the scheduler when it is due. If that is after each step, the loop calls `advance`."""

    def __init__(self, recipe: Recipe, optimizer: Optimizer) -> None:
        self.scheduler = recipe.scheduler and _checked(recipe.scheduler(optimizer))
        self._monitor = recipe.monitor
        self._plateau = self.scheduler if isinstance(self.scheduler, ReduceLROnPlateau) else None
        is_plateau = self._plateau is not None
        self.interval = recipe.scheduler_interval if self.scheduler and not is_plateau else None
        self._has_stepped = False
        if is_plateau and recipe.validation is None and not is_from_training(self._monitor):
            raise ContractError(
                f"ReduceLROnPlateau steps with monitor={self._monitor!r}, but this fit has no "
                "val_loader. Pass one, or pass monitor='train/loss'."
            )

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        if not is_from_training(self._monitor):
            self._step_plateau(metrics)

    def after_epoch(self, metrics: Mapping[str, float]) -> None:
        if self.interval == "epoch":
            self.advance()
        elif is_from_training(self._monitor):
            self._step_plateau(metrics)

    def _step_plateau(self, metrics: Mapping[str, float]) -> None:
        if self._plateau:
            self._plateau.step(monitored_value("ReduceLROnPlateau", self._monitor, metrics))

    def advance(self) -> None:
        if self.scheduler is None:
            return
        if self._has_stepped:
            self.scheduler.step()
            return
        self._has_stepped = True
        # Loss scaling often skips the first step, which torch takes for calls in the wrong order.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            self.scheduler.step()


def _checked(scheduler: object) -> LRScheduler:
    if not isinstance(scheduler, LRScheduler):
        raise ContractError(
            f"The scheduler factory returned {short_repr(scheduler)}, but it must return an "
            "LRScheduler, as in lambda optimizer: StepLR(optimizer, 100)."
        )
    return scheduler
