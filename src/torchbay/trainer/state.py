"""How far a fit has come: the ``trainer`` entry of a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any

from torchbay.checkpoint import migrations
from torchbay.errors import CheckpointError
from torchbay.trainer.callbacks.dispatch import Dispatcher
from torchbay.trainer.metrics import Means


class FitState:
    def __init__(
        self,
        means: Means,
        callbacks: Dispatcher,
        hyperparameters: dict[str, object],
        *,
        has_scheduler: bool,
    ) -> None:
        self.epoch = self.step = 0
        #: A row for each whole epoch.
        self.history: list[dict[str, float]] = []
        #: The step of the latest validation, and its figures.
        self.validated_at = 0
        self.validation: dict[str, float] = {}
        #: What the optimizer and the scheduler were made with; ``None`` if a checkpoint lacks it.
        self.hyperparameters: dict[str, object] | None = hyperparameters
        self._means, self._callbacks, self._has_scheduler = means, callbacks, has_scheduler
        # As JSON lines. Saving thousands of dicts after every epoch would cost more than the epoch.
        self._history_text = ""

    def end_epoch(self, row: dict[str, float]) -> None:
        self.history.append(row)
        self._history_text += json.dumps(row) + "\n"
        self._means.clear()
        self.epoch += 1

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "step": self.step,
            "history": self._history_text,
            "validated_at": self.validated_at,
            "validation": self.validation,
            "hyperparameters": self.hyperparameters,
            "sums": self._means.states(),
            "has_scheduler": self._has_scheduler,
            "callbacks": self._callbacks.states(),
            "owed_calls": self._callbacks.owed(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrations.trainer_state(state)
        if state["has_scheduler"] and not self._has_scheduler:
            raise CheckpointError("it was trained with a scheduler, and this fit has none")
        self.epoch, self.step, history = state["epoch"], state["step"], state["history"]
        self._history_text = history
        self.history = [json.loads(line) for line in history.splitlines()]
        self.validated_at = state["validated_at"]
        self.validation = state["validation"]
        self.hyperparameters = state["hyperparameters"]
        self._means.restore(state["sums"])
        self._callbacks.restore(state["callbacks"], state["owed_calls"])
