"""Monitoring one metric, for early stopping, the best checkpoint and a plateau scheduler."""

import abc
from collections.abc import Mapping

from torchbay.core.messages import did_you_mean, short_repr, warn
from torchbay.errors import MisconfigurationException
from torchbay.trainer.callbacks.events import Event


class BuiltIn:
    """One of our own callbacks. It waits for others to log its metric, and can be called twice."""

    #: The metric that it decides by. A logger has none.
    monitor = ""


class MetricWatcher(BuiltIn, abc.ABC):
    """Checks its metric once for each validation, or for each epoch if it is from training."""

    def __init__(self, monitor: str, mode: str) -> None:
        if mode not in ("min", "max"):
            raise MisconfigurationException(
                f"mode={short_repr(mode)} is unknown. Pass 'min' or 'max'."
            )
        #: The sign makes a lower value the better one.
        self.monitor, self._sign = checked_name(monitor), 1 if mode == "min" else -1
        #: A checkpoint holds this beside the scores.
        self._goal = f"the {'lowest' if mode == 'min' else 'highest'} {monitor}"
        #: The step of the latest validation in mid-epoch, which the epoch's end may repeat.
        self._checked_at = -1

    def on_validation_end(self, event: Event) -> None:
        if not any(map(is_from_training, [self.monitor, *event.metrics])):  # It is in mid-epoch.
            self._checked_at = event.step
            self._check(event)

    def on_epoch_end(self, event: Event) -> None:
        if event.step != self._checked_at:
            self._check(event)

    @abc.abstractmethod
    def _check(self, event: Event) -> None: ...

    def _can_compare(self, goal: object) -> bool:
        """Whether a checkpoint's scores can be compared with this fit's. It warns if not."""
        if goal != self._goal:
            warn(
                f"{type(self).__name__} tracked {goal} when the checkpoint was saved, but now "
                f"tracks {self._goal}. It starts again without the earlier scores."
            )
        return goal == self._goal


def checked_name(monitor: object) -> str:
    if not isinstance(monitor, str):
        raise MisconfigurationException(
            f"monitor={short_repr(monitor)}: this must be a metric's name, such as 'val/loss'."
        )
    return monitor


def is_from_training(name: str) -> bool:
    """Such a mean is only known at the end of an epoch."""
    return name.startswith("train/")


def monitored_value(owner: str, monitor: str, metrics: Mapping[str, float]) -> float:
    if monitor not in metrics:
        raise MisconfigurationException(
            f"{owner} monitors {short_repr(monitor)}, which this fit does not report."
            f"{did_you_mean(monitor, metrics)} Pass a validation loader, log it with event.log, or "
            f"monitor one of: {', '.join(metrics)}."
        )
    return metrics[monitor]
