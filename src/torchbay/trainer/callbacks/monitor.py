"""Monitoring one metric, for early stopping, the best checkpoint and a plateau scheduler."""

import abc
from collections.abc import Mapping

from torchbay.core.messages import did_you_mean, short_repr, warn
from torchbay.errors import MisconfigurationException
from torchbay.trainer.callbacks.events import Event


class BuiltIn:
    """One of our own callbacks. It waits for others to log its metric, and can be called twice."""

    #: The metric that it decides by. A logger has none, but has a method ``amend``.
    monitor = ""


class MetricWatcher(BuiltIn, abc.ABC):
    """Checks its metric once for each validation, or for each epoch if it is from training."""

    #: The step of the latest validation in mid-epoch, which the epoch's end may repeat.
    _checked_at = -1

    def on_validation_end(self, event: Event) -> None:
        if is_due_in_mid_epoch(self.monitor, event.metrics):
            self._checked_at = event.step
            self._check(event)

    def on_epoch_end(self, event: Event) -> None:
        if event.step != self._checked_at:
            self._check(event)

    @abc.abstractmethod
    def _check(self, event: Event) -> None: ...


def checked_name(monitor: object) -> str:
    if not isinstance(monitor, str):
        raise MisconfigurationException(
            f"monitor={short_repr(monitor)}: this must be a metric's name, such as 'val/loss'."
        )
    return monitor


def sign_of(mode: object) -> int:
    """The factor that makes a lower value the better one."""
    if not isinstance(mode, str) or mode not in ("min", "max"):
        raise MisconfigurationException(f"mode={short_repr(mode)} is unknown. Pass 'min' or 'max'.")
    return 1 if mode == "min" else -1


def goal_of(monitor: str, sign: int) -> str:
    """The metric and the mode, in words. A checkpoint holds it beside the scores."""
    return f"the {'lowest' if sign > 0 else 'highest'} {monitor}"


def has_same_goal(owner: str, saved: object, goal: str) -> bool:
    """Whether a checkpoint's scores can be compared with this fit's. It warns if not."""
    if saved != goal:
        warn(
            f"{owner} tracked {saved} when the checkpoint was saved, but now tracks {goal}. It "
            "starts again without the earlier scores."
        )
    return saved == goal


def is_from_training(name: str) -> bool:
    """Such a mean is only known at the end of an epoch."""
    return name.startswith("train/")


def is_due_in_mid_epoch(monitor: str, metrics: Mapping[str, float]) -> bool:
    """Whether a validation's metrics are to be checked now, and not at the end of the epoch."""
    return not is_from_training(monitor) and not any(map(is_from_training, metrics))


def monitored_value(owner: str, monitor: str, metrics: Mapping[str, float]) -> float:
    if monitor not in metrics:
        raise MisconfigurationException(
            f"{owner} monitors {short_repr(monitor)}, which this fit does not report."
            f"{did_you_mean(monitor, metrics)} Pass a validation loader, log it with event.log, or "
            f"monitor one of: {', '.join(metrics)}."
        )
    return metrics[monitor]
