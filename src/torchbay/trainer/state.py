"""How far a fit has come: the ``trainer`` entry of a checkpoint."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from torchbay.checkpoint import migrations
from torchbay.trainer.callbacks.dispatch import Dispatcher
from torchbay.trainer.metrics import Means
from torchbay.trainer.modes import TrainMode


class FitState:
    #: Its state holds what differs between the ranks already, so only rank 0's is saved.
    gathers_its_state = True

    def __init__(
        self, means: Means, callbacks: Dispatcher, mode: TrainMode, options: dict[str, object]
    ) -> None:
        #: Tells this run's checkpoints from another's. Only rank 0's is used.
        self.run: str | None = uuid.uuid4().hex
        self.epoch = self.step = 0
        #: Whether all of the epoch's batches are done, and only its end is still to come.
        self.is_epoch_trained = False
        #: A row for each whole epoch.
        self.history: list[dict[str, float]] = []
        #: The step of the latest validation, its figures, and the data that they come from.
        self.validated_at = 0
        self.validation: dict[str, float] = {}
        self.val_data: dict[str, dict[str, Any]] | None = None  # Any: as `Validation` gives it.
        #: What the optimizer and the scheduler were made with; ``None`` if a checkpoint lacks it.
        self.options: dict[str, object] | None = options
        #: Whether a checkpoint is to owe the call that is under way, too.
        self.owes_running_call = False
        self._means, self._callbacks, self._mode = means, callbacks, mode
        # All rows but the last, which callbacks may add to, as JSON lines. Saving thousands of
        # dicts after every epoch would cost more than the epoch.
        self._history_text = ""

    def end_epoch(self, row: dict[str, float]) -> None:
        self._history_text += _lines(self.history[-1:])
        self.history.append(row)
        self._means.clear()
        self.epoch, self.is_epoch_trained = self.epoch + 1, False

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        callbacks, own_callbacks = self._callbacks.states()
        return {
            "run": self.run,
            "epoch": self.epoch,
            "step": self.step,
            "is_epoch_trained": self.is_epoch_trained,
            "history": self._history_text + _lines(self.history[-1:]),
            "validated_at": self.validated_at,
            "validation": self.validation,
            "val_data": self.val_data,
            "hyperparameters": self.options,
            "modes": self._mode.state(),
            "sums": self._means.states(),
            "callbacks": callbacks,
            "own_callbacks": own_callbacks,
            "owed_calls": self._callbacks.owed(with_running=self.owes_running_call),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrations.trainer_state(state)
        self.run, self.epoch, self.step = state["run"], state["epoch"], state["step"]
        self.is_epoch_trained = state["is_epoch_trained"]
        self.history = [json.loads(line) for line in state["history"].splitlines()]
        self._history_text = _lines(self.history[:-1])
        self.validated_at, self.validation = state["validated_at"], state["validation"]
        self.val_data, self.options = state["val_data"], state["hyperparameters"]
        self._mode.restore(state["modes"])
        self._means.restore(state["sums"])
        self._callbacks.restore(state["callbacks"], state["own_callbacks"], state["owed_calls"])


def _lines(rows: list[dict[str, float]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
