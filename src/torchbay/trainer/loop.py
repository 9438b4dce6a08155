"""The training loop, as each worker runs it."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from torchbay.core.messages import warn
from torchbay.data.loader import PreparedLoader, put_back, shares
from torchbay.data.sharding import Share
from torchbay.distributed.collectives import CommonRefusal
from torchbay.distributed.dtensors import full_tensor
from torchbay.trainer import passes
from torchbay.trainer.callbacks.dispatch import Dispatcher, Moment
from torchbay.trainer.checkpoints import Checkpoints
from torchbay.trainer.metrics import BatchMetrics, Means, StepMetrics, loss_of, means_of
from torchbay.trainer.modes import TrainMode
from torchbay.trainer.progress import Status, progress_bar
from torchbay.trainer.reporting import Reporter
from torchbay.trainer.running import ModelRun
from torchbay.trainer.schedule import Schedule
from torchbay.trainer.settings import Length, Recipe, Settings
from torchbay.trainer.state import FitState
from torchbay.trainer.stopping import StopVote


class Fit:
    def __init__(
        self,
        run: ModelRun,
        settings: Settings,
        recipe: Recipe,
        loader: PreparedLoader[object],
        length: Length,
    ) -> None:
        worker, self._loader, self._length = run.worker, loader, length
        self._worker, self._settings, self._recipe = worker, settings, recipe
        self._termination, self._vote = run.termination, StopVote(run)
        self._validation = (
            passes.Validation(run, recipe.validation, settings) if recipe.validation else None
        )
        self._model, self._optimizer = worker.prepare(
            run.model,
            recipe.optimizer,
            sync_batchnorm=settings.sync_batchnorm,
            initialize=recipe.initialize,
        )
        # Even a context that does nothing costs a small step 2%.
        self._is_mixed = not isinstance(worker.autocast(), contextlib.nullcontext)
        self._schedule = schedule = Schedule(recipe, self._optimizer, length)
        callbacks = [*filter(None, [schedule.plateau]), *settings.callbacks]
        self._callbacks = Dispatcher(callbacks, worker, lambda *call: self._reporter.call(*call))
        self._means = Means(worker)
        self._mode = TrainMode(self._model, self._optimizer)
        self._state = FitState(self._means, self._callbacks, self._mode, schedule.options)
        parts = {"optimizer": self._optimizer, "loader": self._loader}
        self._checkpoints = Checkpoints(
            worker, settings, self._state, schedule, parts, self._model, self._validation
        )
        #: The row of an epoch that was cut short. No checkpoint has it: a resumed fit goes on.
        self._cut_rows: list[dict[str, float]] = []
        self._reporter: Reporter = Reporter(
            worker,
            self._model,
            self._optimizer,
            self._state,
            self._means,
            self._callbacks,
            self._checkpoints,
            self._vote.request,
        )

    def run(self) -> list[dict[str, float]]:
        """Train, and return the history."""
        settings, state = self._settings, self._state
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(self._checkpoints.opened(self._recipe.resume))
            if settings.checkpoint:
                contexts.enter_context(self._termination)
            if settings.progress and self._worker.is_main:
                contexts.enter_context(progress_bar(self._status))
            contexts.callback(self._optimizer.zero_grad)
            contexts.enter_context(torch.enable_grad())
            contexts.push(lambda kind, *_: self._end(has_failed=kind is not None))
            contexts.enter_context(self._saving_before_a_refusal())
            self._start()
            self._mode.watch(contexts, is_resumed=state.step > 0)
            # The vote is first, so that all ranks hear of a SIGTERM in the last epoch too.
            while not self._vote.passes(state.step) and state.epoch < settings.epoch_limit:
                has_steps_left = state.step < settings.step_limit
                if state.is_epoch_trained or (has_steps_left and self._train()):
                    self._end_epoch()
                else:
                    self._cut_epoch_short(has_trained=has_steps_left)
                    break
        return state.history + self._cut_rows

    def _start(self) -> None:
        self._optimizer.zero_grad()
        if self._validation and (self._worker.world_size > 1 or self._state.val_data):
            self._validation.look_ahead()
            self._notice_other_validation_data()
        is_fork = self._state.step > 0 and not self._checkpoints.has_last
        self._callbacks.start(self._moment({}, is_owed=False), is_fork=is_fork)
        self._validate_if_due()  # A callback may have saved just before it.

    def _train(self) -> bool:
        """Go on with the epoch, and say whether its end was reached."""
        worker, optimizer, vote = self._worker, self._optimizer, self._vote
        settings, state, mode = self._settings, self._state, self._mode
        limit, every = settings.step_limit, settings.checkpoint_every
        is_heard = self._callbacks.has("on_step_end")
        is_scheduled = self._schedule.interval == "step"
        window: list[BatchMetrics] = []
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
                        window.append(BatchMetrics(self._learn(each), each.size))
                    continue
                metrics = self._learn(each)
                if mode.doubtful:
                    mode.check(has_stepped=False)
                norm = worker.step(optimizer, max_norm=settings.max_norm)
                if mode.doubtful:
                    mode.check(has_stepped=True)
                figures = self._figures(norm) if is_heard else {}
                if is_scheduled:
                    self._schedule.advance()
                state.step += 1
                if is_heard:
                    means = StepMetrics([*window, BatchMetrics(metrics, each.size)], figures)
                    self._callbacks.call(["on_step_end"], self._moment(means))
                window.clear()
                optimizer.zero_grad()
                has_validated = settings.validate_every and self._validate_if_due()
                is_due = settings.checkpoint and state.step >= min(vote.next_step, limit)
                may_stop = is_heard or has_validated or is_due
                if (may_stop and vote.passes(state.step)) or state.step >= limit:
                    return False
                if every and state.step % every == 0:
                    self._checkpoints.save_last()
        state.is_epoch_trained = True
        return True

    def _learn(self, each: Share[object]) -> Mapping[str, object]:
        """The forward and backward passes of one batch."""
        worker, job = self._worker, self._recipe.training
        if not each.size and worker.world_size == 1:  # Its mean would be 0/0.
            return {}
        if self._is_mixed:
            with worker.autocast():
                output = job.step(self._model, each.batch)
        else:
            output = job.step(self._model, each.batch)
        metrics: Mapping[str, object]
        if type(output) is torch.Tensor and output.requires_grad and not output.ndim:
            loss, metrics = output, {"loss": output}  # As below, but this runs on every step.
        else:
            metrics = means_of(output, has_rows=job.compute_metrics is not None)
            loss = loss_of(metrics)
        self._means.add(metrics, each.size)
        worker.backward(loss, weight=each.weight)
        return metrics

    def _end_epoch(self) -> None:
        state = self._state
        if not (row := self._means.over_ranks("train/")):
            raise passes.no_batches(f"training loader, in epoch {state.epoch},")
        self._checkpoints.require_finite()
        hooks = ["on_validation_end", "on_epoch_end"] if self._validate() else ["on_epoch_end"]
        row |= state.validation if self._validation else {}
        if self._schedule.interval == "epoch":
            self._schedule.advance()
        moment = self._moment(row)
        state.end_epoch(row)  # First, so that what a callback saves is past this epoch.
        try:
            self._callbacks.call(hooks, moment)
        except Exception:
            if self._worker.world_size == 1:  # Other ranks would not know to join the save.
                self._checkpoints.save_last(owing_running_call=True)
            raise
        self._checkpoints.save_last()

    def _cut_epoch_short(self, *, has_trained: bool) -> None:
        """Save, and then report. The report is no part of what a resumed fit goes on from."""
        state = self._state
        if not (row := self._means.over_ranks("train/")):
            return
        self._checkpoints.require_finite()
        if has_trained:
            self._checkpoints.save_last()
        if self._termination.is_requested:
            return
        hooks = ["on_epoch_end"]
        if self._validation and state.validated_at == state.step:
            row |= state.validation
        elif self._validation:
            row |= self._validation.run(self._model)
            hooks.insert(0, "on_validation_end")
        self._cut_rows.append(row)
        moment = self._moment(row, is_owed=False)
        self._callbacks.call(hooks, moment, without=self._schedule.plateau)

    def _validate_if_due(self) -> bool:
        every, state = self._settings.validate_every, self._state
        if not every or not state.step or state.step % every or not self._validate():
            return False
        self._callbacks.call(["on_validation_end"], self._moment(dict(state.validation)))
        return True

    def _validate(self) -> bool:
        """Validate, unless that has been done at this step. Say whether it was done now."""
        state, validation = self._state, self._validation
        if validation is None or state.validated_at == state.step:
            return False
        if is_first := not validation.has_run:  # A mistake in it, or in a monitor, shows only now.
            self._checkpoints.save_last()
        state.validation, state.validated_at = validation.run(self._model), state.step
        if is_first:  # Only now is the length of a stream known.
            self._notice_other_validation_data()
        return True

    def _notice_other_validation_data(self) -> None:
        state, validation = self._state, self._validation
        changes = validation.changes_from(state.val_data) if validation and state.val_data else {}
        if change := next(filter(None, changes.values()), None):
            if self._worker.is_main:
                warn(
                    f"The validation data has changed since the checkpoint: {change}. Early "
                    "stopping, the best checkpoint and a plateau scheduler start afresh."
                )
            state.val_data = None
            unchanged = [prefix for prefix, change in changes.items() if not change]
            self._callbacks.forget_validation_scores(self._moment({}), unchanged)

    def _figures(self, norm: torch.Tensor | None) -> dict[str, object]:
        """Those of the step just taken. The scheduler is about to change the rate."""
        rate = self._optimizer.param_groups[0].get("lr")
        figures = {
            "lr": rate.clone() if isinstance(rate, torch.Tensor) else rate,
            "grad_norm": None if norm is None else full_tensor(norm),
        }
        return {name: value for name, value in figures.items() if value is not None}

    def _end(self, *, has_failed: bool) -> None:
        self._reporter.has_failed = has_failed
        self._callbacks.end(self._moment([{}, *self._state.history[-1:], *self._cut_rows][-1]))

    @contextlib.contextmanager
    def _saving_before_a_refusal(self) -> Iterator[None]:
        first_step = self._state.step
        try:
            yield
        except CommonRefusal:
            if self._state.step > first_step:
                self._checkpoints.save_last(owing_running_call=True)
            raise

    def _moment(self, metrics: Mapping[str, float], *, is_owed: bool = True) -> Moment:
        return Moment(self._state.epoch, self._state.step, metrics, is_owed)

    def _status(self) -> Status:
        settings, state = self._settings, self._state
        latest = [{}, *state.history[-1:]][-1] | state.validation | [{}, *self._cut_rows][-1]
        epoch = int(min(state.epoch + 1, settings.epoch_limit))
        return Status(epoch, state.step, self._length.total, latest)
