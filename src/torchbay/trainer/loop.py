"""The training loop, as each worker runs it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import torch

from torchbay.core.messages import warn
from torchbay.data.loader import PreparedLoader, look_ahead, put_back, shares
from torchbay.data.sharding import Share
from torchbay.distributed.collectives import CommonRefusal
from torchbay.distributed.dtensors import full_tensor
from torchbay.errors import CheckpointError, ContractError
from torchbay.trainer.callbacks.dispatch import Dispatcher, Moment
from torchbay.trainer.callbacks.events import Event, ReadOnlyMetrics
from torchbay.trainer.callbacks.keep_checkpoints import KeepCheckpoints
from torchbay.trainer.callbacks.monitor import MetricWatcher, is_from_training
from torchbay.trainer.metrics import StepMetrics, loss_of, means_of
from torchbay.trainer.options import Settings, Step
from torchbay.trainer.passes import Evaluator, no_batches
from torchbay.trainer.progress import progress_bar
from torchbay.trainer.running import ModelRun
from torchbay.trainer.schedule import Plateau, Schedule
from torchbay.trainer.state import FitState
from torchbay.trainer.stopping import StopVote


class Fit:
    def __init__(
        self,
        run: ModelRun,
        settings: Settings,
        loader: PreparedLoader[object],
        step: Step,
        schedule: Schedule,
        evaluators: Mapping[str, Evaluator],
    ) -> None:
        """The model has been prepared. `evaluators` are under the prefixes of their metrics."""
        self._worker, self._model, self._settings = run.worker, run.model, settings
        self._loader, self._step, self._evaluators = loader, step, evaluators
        self._schedule, self._optimizer = schedule, schedule.optimizer
        self._has_rows = any(each.compute_metrics is not None for each in evaluators.values())
        # Even a context that does nothing costs a small step 2%.
        self._is_mixed = not isinstance(run.worker.autocast(), contextlib.nullcontext)
        self._vote = StopVote(run.worker)
        callbacks = [*filter(None, [schedule.plateau]), *settings.callbacks]
        self._callbacks = Dispatcher(callbacks, run.worker, self._tell)
        self._state = FitState(
            run.worker, settings, run.model, loader, schedule, evaluators, self._callbacks
        )
        #: The row of an epoch that was cut short. No checkpoint has it: a resumed fit goes on.
        self._cut_rows: list[dict[str, float]] = []
        self._has_validated = self._has_failed = False

    def run(self, resume: bool | Path) -> list[dict[str, float]]:
        """Train, and return the history."""
        settings, state = self._settings, self._state
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(state.opened(resume))
            if settings.last:
                contexts.enter_context(self._vote.termination)
            if settings.progress and self._worker.is_main:
                contexts.enter_context(progress_bar(self._status, self._schedule.total))
            contexts.callback(self._optimizer.zero_grad)
            contexts.enter_context(torch.enable_grad())
            contexts.push(lambda kind, *_: self._end(has_failed=kind is not None))
            first_step = state.step
            try:
                self._start()
                state.mode.watch(contexts, is_resumed=first_step > 0)
                # The vote is first, so that all ranks hear of a SIGTERM in the last epoch too.
                while not self._vote.passes(state.step) and state.epoch < settings.epoch_limit:
                    has_steps_left = state.step < settings.step_limit
                    if state.is_epoch_trained or (has_steps_left and self._train()):
                        self._end_epoch()
                    else:
                        self._cut_epoch_short(has_trained=has_steps_left)
                        break
            except CommonRefusal:
                if state.step > first_step:
                    state.save_last()
                raise
        return state.history + self._cut_rows

    def _start(self) -> None:
        state, moment = self._state, self._moment({}, is_owed=False)
        self._optimizer.zero_grad()
        if self._worker.world_size > 1 or state.val_data:
            with self._worker.fork_random():
                for each in self._evaluators.values():
                    look_ahead(each.loader)  # So that what is wrong with it shows before training.
            self._notice_other_validation_data()
        for callback in self._callbacks if state.step and not state.has_last else ():
            if isinstance(callback, KeepCheckpoints):
                callback.fork()
        self._callbacks.start(moment)
        self._validate_if_due()  # A callback may have saved just before it.

    def _train(self) -> bool:
        """Go on with the epoch, and say whether its end was reached."""
        worker, optimizer, vote = self._worker, self._optimizer, self._vote
        settings, state, mode = self._settings, self._state, self._state.mode
        limit, every = settings.step_limit, settings.checkpoint_every
        is_heard = any(hasattr(each, "on_step_end") for each in self._callbacks)
        is_scheduled = self._schedule.interval == "step"
        window: list[tuple[Mapping[str, object], float]] = []
        batches = shares(self._loader, "refuse", holds_epoch=True)
        with contextlib.closing(batches):
            for each in batches:
                if not each.window_size:  # No rank has anything to learn from.
                    continue
                if state.step == self._schedule.promised:
                    put_back(self._loader, each)
                    raise CommonRefusal(
                        f"The schedule ends at total_steps={state.step}, but the fit does not: an "
                        "epoch has started again, or has more batches than the loader's length. "
                        "Pass max_steps in place of max_epochs."
                    )
                if not each.ends_window:
                    with worker.no_sync(self._model):
                        window.append((self._learn(each), each.size))
                    continue
                metrics = self._learn(each)
                if mode.doubtful:
                    mode.check(has_stepped=False)
                norm = worker.step(optimizer, max_norm=settings.max_norm)
                if mode.doubtful:
                    mode.check(has_stepped=True)
                if is_heard:
                    means = StepMetrics([*window, (metrics, each.size)])
                    rate = optimizer.param_groups[0].get("lr")  # The scheduler is about to set it.
                    means.setdefault("train/lr", rate.clone() if torch.is_tensor(rate) else rate)
                    means.setdefault("train/grad_norm", None if norm is None else full_tensor(norm))
                if is_scheduled:
                    self._schedule.advance()
                state.step += 1
                if is_heard:
                    self._callbacks.call(["on_step_end"], self._moment(means))
                window.clear()
                optimizer.zero_grad()
                has_validated = settings.validate_every and self._validate_if_due()
                is_due = settings.last and state.step >= min(vote.next_step, limit)
                may_stop = is_heard or has_validated or is_due
                if (may_stop and vote.passes(state.step)) or state.step >= limit:
                    return False
                if every and state.step % every == 0:
                    state.save_last()
        state.is_epoch_trained = True
        return True

    def _learn(self, each: Share[object]) -> Mapping[str, object]:
        """The forward and backward passes of one batch."""
        worker = self._worker
        if not each.size and worker.world_size == 1:  # Its mean would be 0/0.
            return {}
        if self._is_mixed:
            with worker.autocast():
                output = self._step(self._model, each.batch)
        else:
            output = self._step(self._model, each.batch)
        metrics: Mapping[str, object]
        if type(output) is torch.Tensor and output.requires_grad and not output.ndim:
            loss, metrics = output, {"loss": output}  # As below, but this runs on every step.
        else:
            metrics = means_of(output, has_rows=self._has_rows)
            loss = loss_of(metrics)
        self._state.means.add(metrics, each.size)
        worker.backward(loss, weight=each.weight)
        return metrics

    def _end_epoch(self) -> None:
        state = self._state
        if not (row := state.means.over_ranks("train/")):
            raise no_batches(f"training loader, in epoch {state.epoch},")
        state.require_finite()
        hooks = ["on_validation_end", "on_epoch_end"] if self._validate() else ["on_epoch_end"]
        row |= state.validation if self._evaluators else {}
        if self._schedule.interval == "epoch":
            self._schedule.advance()
        moment = self._moment(row)
        state.end_epoch(row)  # First, so that what a callback saves is past this epoch.
        try:
            self._callbacks.call(hooks, moment)
        except Exception:
            if self._worker.world_size == 1:  # Other ranks would not know to join the save.
                state.save_last()
            raise
        state.save_last()

    def _cut_epoch_short(self, *, has_trained: bool) -> None:
        """Save, and then report. The report is no part of what a resumed fit goes on from."""
        state = self._state
        if not (row := state.means.over_ranks("train/")):
            return
        state.require_finite()
        if has_trained:
            state.save_last()
        if self._vote.termination.is_requested:
            return
        hooks = ["on_epoch_end"]
        if self._evaluators and state.validated_at == state.step:
            row |= state.validation
        elif self._evaluators:
            row |= self._evaluate()
            hooks.insert(0, "on_validation_end")
        self._cut_rows.append(row)
        moment = self._moment(row, is_owed=False)
        self._callbacks.call(hooks, moment, without=self._schedule.plateau)

    def _end(self, *, has_failed: bool) -> None:
        self._has_failed = has_failed
        try:
            self._callbacks.finish_logs()
        finally:
            self._callbacks.end(self._moment([{}, *self._state.history[-1:], *self._cut_rows][-1]))

    def _validate_if_due(self) -> bool:
        every, state = self._settings.validate_every, self._state
        if not every or not state.step or state.step % every or not self._validate():
            return False
        self._callbacks.call(["on_validation_end"], self._moment(dict(state.validation)))
        return True

    def _validate(self) -> bool:
        """Validate, unless that has been done at this step. Say whether it was done now."""
        state = self._state
        if not self._evaluators or state.validated_at == state.step:
            return False
        if not self._has_validated:  # A mistake in it, or in a monitor, shows only now.
            state.save_last()
        state.validation, state.validated_at = self._evaluate(), state.step
        if not self._has_validated:  # Only now is the length of a stream known.
            self._notice_other_validation_data()
        self._has_validated = True
        return True

    def _evaluate(self) -> dict[str, float]:
        return {
            f"{prefix}{name}": value
            for prefix, each in self._evaluators.items()
            for name, value in each.evaluate(self._model).items()
        }

    def _notice_other_validation_data(self) -> None:
        saved = self._state.val_data or {}
        changes = {
            prefix: each.change_from(saved[prefix]) if prefix in saved else None
            for prefix, each in self._evaluators.items()
        }
        if change := next(filter(None, changes.values()), None):
            if self._worker.is_main:
                warn(
                    f"The validation data has changed since the checkpoint: {change}. Early "
                    "stopping, the best checkpoint and a plateau scheduler start afresh."
                )
            self._state.val_data = None
            valid = ("train/", *(prefix for prefix in changes if not changes[prefix]))
            for each in self._callbacks:
                if isinstance(each, MetricWatcher | Plateau) and not each.monitor.startswith(valid):
                    self._tell(each, "forget_scores", self._moment({}))

    def _tell(self, callback: object, hook: str, moment: Moment) -> None:
        """Call one callback's hook. What it logs is shared before it saves, and when it returns."""
        state, metrics, logged = self._state, moment.metrics, dict[str, float]()

        def log(new: dict[str, float]) -> None:
            for name, value in new.items():
                is_training = is_from_training(name)
                if hook == "on_step_end" and is_training and name not in metrics:
                    assert isinstance(metrics, StepMetrics | dict)  # A checkpoint holds a dict.
                    metrics.setdefault(name, value)
                    state.means.add({name.removeprefix("train/"): value}, 1)
                elif hook == "on_epoch_end" or (hook == "on_validation_end" and not is_training):
                    logged[name] = value
                else:
                    raise ContractError(
                        f"event.log cannot add {name!r} in {hook}. Log in on_epoch_end, in "
                        "on_step_end for new names that start with 'train/', or in "
                        "on_validation_end for others."
                    )

        def save(path: Path) -> None:
            if self._has_failed:
                raise CheckpointError(
                    f"{path} was not written: the fit has failed, perhaps in mid-step, so it could "
                    "not be resumed from here. Save in on_step_end, or pass checkpoint_every."
                )
            self._publish(logged, hook, moment)
            if isinstance(callback, KeepCheckpoints) and not state.has_last:
                # Or a kill could leave a kept checkpoint of a run that nothing can resume.
                state.save_last()
            state.save(path)

        shown = metrics if isinstance(metrics, StepMetrics) else ReadOnlyMetrics(metrics)
        parts = self._worker, self._model, self._optimizer, moment.epoch, moment.step
        getattr(callback, hook)(Event(*parts, shown, self._vote.request, save, log))
        self._publish(logged, hook, moment)

    def _publish(self, logged: dict[str, float], hook: str, moment: Moment) -> None:
        """Every rank gets the same values, so that all take the same decisions."""
        if hook not in ("on_validation_end", "on_epoch_end") or self._has_failed:
            return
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

    def _moment(self, metrics: Mapping[str, float], *, is_owed: bool = True) -> Moment:
        return Moment(self._state.epoch, self._state.step, metrics, is_owed)

    def _status(self) -> tuple[int, int, Mapping[str, float]]:
        state = self._state
        latest = [{}, *state.history[-1:]][-1] | state.validation | [{}, *self._cut_rows][-1]
        return int(min(state.epoch + 1, self._settings.epoch_limit)), state.step, latest
