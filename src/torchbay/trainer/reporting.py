"""Making the event for a callback, and doing what the callback asks through it."""

from collections.abc import Callable
from pathlib import Path

import attrs
from torch import nn
from torch.optim import Optimizer

from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, ContractError
from torchbay.trainer.callbacks.dispatch import Dispatcher, Moment
from torchbay.trainer.callbacks.events import Event, ReadOnlyMetrics
from torchbay.trainer.callbacks.monitor import is_from_training
from torchbay.trainer.checkpoints import Checkpoints
from torchbay.trainer.metrics import Means, StepMetrics
from torchbay.trainer.state import FitState


@attrs.define
class Reporter:
    _worker: Worker
    _model: nn.Module
    _optimizer: Optimizer
    _state: FitState
    _means: Means
    _callbacks: Dispatcher
    _checkpoints: Checkpoints
    _stop: Callable[[], None]
    has_failed: bool = False

    def call(self, function: Callable[[Event], object], hook: str, moment: Moment) -> None:
        """Call one callback's hook. What it logs is shared before it saves, and when it returns."""
        logged: dict[str, float] = {}
        may_log = (
            hook in ("on_validation_end", "on_epoch_end") and not self._callbacks.is_in_built_in
        )

        def log(metrics: dict[str, float]) -> None:
            if hook == "on_step_end":
                self._log_step(metrics, moment)
            elif may_log and (hook == "on_epoch_end" or not any(map(is_from_training, metrics))):
                logged.update(metrics)
            else:
                raise ContractError(
                    f"event.log cannot add {', '.join(metrics)} in {hook}. Log in on_epoch_end, in "
                    "on_step_end for names that start with 'train/', or in on_validation_end for "
                    "others."
                )

        def save(path: Path) -> None:
            if may_log:
                self._publish(logged, hook, moment)
            self._save(path)

        metrics = moment.metrics
        shown = metrics if isinstance(metrics, StepMetrics) else ReadOnlyMetrics(metrics)
        parts = self._worker, self._model, self._optimizer, moment.epoch, moment.step
        function(Event(*parts, shown, self._stop, save, log))
        if may_log:
            self._publish(logged, hook, moment)

    def _log_step(self, metrics: dict[str, float], moment: Moment) -> None:
        if wrong := [
            name for name in metrics if not is_from_training(name) or name in moment.metrics
        ]:
            raise ContractError(
                f"event.log cannot add {wrong[0]!r} in on_step_end, where a name must be new and "
                "start with 'train/'. Rename it, or log it in on_validation_end."
            )
        figures = {name.removeprefix("train/"): value for name, value in metrics.items()}
        self._means.add(figures, 1)
        if isinstance(moment.metrics, StepMetrics):
            moment.metrics.add(figures)

    def _publish(self, logged: dict[str, float], hook: str, moment: Moment) -> None:
        """Every rank gets the same values, so that all take the same decisions."""
        state, by_rank = self._state, self._worker.all_gather(dict(logged))
        for name in dict.fromkeys(name for each in by_rank for name in each):
            values = [each[name] for each in by_rank if name in each]
            value = values[0] if len(set(values)) == 1 else sum(values) / len(values)
            assert isinstance(moment.metrics, dict)
            moment.metrics[name] = value
            if moment.epoch < state.epoch:
                state.history[-1][name] = value
            if hook == "on_validation_end" and moment.step == state.validated_at:
                state.validation[name] = value

    def _save(self, path: Path) -> None:
        if self.has_failed:
            raise CheckpointError(
                f"{path} was not written: the fit has failed, perhaps in mid-step, so it could not "
                "be resumed from here. Save in on_step_end, or pass checkpoint_every."
            )
        if self._callbacks.is_in_built_in and not self._checkpoints.has_last:
            # Or a kill could leave a kept checkpoint of a run that nothing can resume.
            self._checkpoints.save_last(owing_running_call=True)
        self._checkpoints.save(path)
