"""`EarlyStopping`."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from torchbay.checkpoint import migrations
from torchbay.core.options import positive_number, whole_number
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import MetricWatcher, monitored_value


class EarlyStopping(MetricWatcher):
    """Stop when `monitor` has not improved by more than `min_delta`, `patience` times in a row.

    The metric is checked after each validation, or after each epoch if it is a ``train/…`` metric.
    The model keeps its last weights, not its best. NaN never counts as an improvement.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        *,
        patience: int = 3,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode)
        self._patience = whole_number("patience", patience)
        self._min_delta = 0.0 if min_delta == 0 else positive_number("min_delta", min_delta)
        self._best, self._waited = math.inf, 0

    def on_fit_start(self, event: Event) -> None:
        if event.step == 0:
            self.forget_scores(event)
        elif self._waited >= self._patience:
            event.request_stop()

    def forget_scores(self, event: Event) -> None:
        """Start afresh. The Trainer calls this when the validation data has changed."""
        self._best, self._waited, self._checked_at = math.inf, 0, -1

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "waited": self._waited,
            "judged_at": self._checked_at,
            "goal": self._goal,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrations.monitor_state(state, self._goal)
        if not self._can_compare(state["goal"]):
            state = {"best": math.inf, "waited": 0, "judged_at": -1}
        self._best, self._waited = state["best"], int(state["waited"])
        self._checked_at = int(state["judged_at"])

    def _check(self, event: Event) -> None:
        value = self._sign * monitored_value("EarlyStopping", self.monitor, event.metrics)
        if value < self._best - self._min_delta:
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        if self._waited >= self._patience:
            event.request_stop()
