"""The training loop, as each worker runs it."""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchbay.checkpoint.states import Stateful
from torchbay.engine.model_engine import ModelRun
from torchbay.engine.optimizers import OptimizerFactory
from torchbay.errors import CheckpointError, ContractError
from torchbay.trainer import passes
from torchbay.trainer.events import Event, OnEpochEnd, OnFitStart, OnStepEnd
from torchbay.trainer.metrics import LazyMetrics, Means, Step, as_metrics, loss_of
from torchbay.trainer.progress import Status, progress_bar
from torchbay.trainer.settings import Settings

History: TypeAlias = list[dict[str, float]]


@attrs.frozen
class Recipe:
    """The arguments of one call of `Trainer.fit`, but for the model."""

    train_loader: Iterable[object]
    val_loader: Iterable[object] | None
    step: Step
    optimizer: OptimizerFactory[Optimizer]
    scheduler: Callable[[Optimizer], LRScheduler] | None
    resume: bool


class Fit:
    def __init__(self, run: ModelRun, settings: Settings, recipe: Recipe) -> None:
        worker = run.worker
        self._worker, self._settings, self._recipe = worker, settings, recipe
        self._loader = passes.prepared(worker, recipe.train_loader, settings.accumulate)
        validation = recipe.val_loader
        self._validation = None if validation is None else passes.prepared(worker, validation)
        self._model, self._optimizer = worker.prepare(
            run.model, recipe.optimizer, sync_batchnorm=settings.sync_batchnorm
        )
        self._scheduler = recipe.scheduler and _checked(recipe.scheduler(self._optimizer))
        callbacks = settings.callbacks
        self._on_start = [each.on_fit_start for each in callbacks if isinstance(each, OnFitStart)]
        self._on_step = [each.on_step_end for each in callbacks if isinstance(each, OnStepEnd)]
        self._on_epoch = [each.on_epoch_end for each in callbacks if isinstance(each, OnEpochEnd)]
        self._termination = run.termination
        self._epoch = self._step = 0
        self._history: History = []
        self._means = Means(worker)
        self._should_stop = False

    def run(self) -> History:
        settings, worker = self._settings, self._worker
        if self._recipe.resume:
            self._resume()
        with contextlib.ExitStack() as contexts:
            if settings.checkpoint:
                contexts.enter_context(self._termination)
            if settings.progress and worker.is_main:
                contexts.enter_context(progress_bar(self._status))
            contexts.callback(self._optimizer.zero_grad)
            contexts.enter_context(torch.enable_grad())
            self._optimizer.zero_grad()
            self._model.train()
            self._notify(self._on_start, {})
            while self._epoch < settings.epoch_limit and not self._agree_to_stop():
                if not self._run_epoch():
                    break
        return self._history

    def _run_epoch(self) -> bool:
        """Whether the epoch was finished."""
        has_steps_left = self._step < self._settings.step_limit
        is_whole = has_steps_left and self._train()
        row = self._means.over_ranks("train/")
        if not row:
            if has_steps_left:
                raise passes.no_batches(f"training loader, in epoch {self._epoch},")
            return False
        if has_steps_left and not is_whole:
            self._save()  # Before the row is made, so that a resumed run finishes this epoch.
            if self._termination.is_requested:
                return False
        self._history.append(row | self._validate())
        self._notify(self._on_epoch, dict(self._history[-1]))
        if is_whole:
            self._epoch, self._means = self._epoch + 1, Means(self._worker)
            self._save()
        return is_whole

    def _train(self) -> bool:
        """Go on with the epoch, and say whether its end was reached."""
        worker, model, loader = self._worker, self._model, self._loader
        step, optimizer, settings = self._recipe.step, self._optimizer, self._settings
        every, limit, means = settings.checkpoint_every, settings.step_limit, self._means
        may_stop = bool(self._on_step or settings.checkpoint)

        def learn(batch: object) -> Mapping[str, object]:
            with worker.autocast():
                metrics = as_metrics(step(model, batch))
            loss = loss_of(metrics)
            means.add(metrics, loader.samples)
            worker.backward(loss, weight=loader.weight)
            return metrics

        for batch in loader:
            if not loader.should_step:
                with worker.no_sync(model):
                    learn(batch)
                continue
            metrics = learn(batch)
            worker.step(optimizer, max_norm=settings.max_norm)
            if self._scheduler:
                self._advance(self._scheduler)
            self._step += 1
            if self._on_step:
                self._notify(self._on_step, LazyMetrics(metrics))
            optimizer.zero_grad()
            if (may_stop and self._agree_to_stop()) or self._step >= limit:
                return False
            if every and self._step % every == 0:
                self._save()
        return True

    def _advance(self, scheduler: LRScheduler) -> None:
        if self._step:
            scheduler.step()
            return
        # Loss scaling often skips the first step, which torch takes for calls in the wrong order.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            scheduler.step()

    def _validate(self) -> dict[str, float]:
        if self._validation is None:
            return {}
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        self._validation.set_epoch(0)
        with self._worker.fork_random():
            row = passes.evaluate(
                self._worker, self._model, self._validation, self._recipe.step, "val/"
            )
        for module, was_training in modes:
            module.training = was_training
        return row

    def _notify(
        self, hooks: Sequence[Callable[[Event], None]], metrics: Mapping[str, float]
    ) -> None:
        event = Event(
            self._worker, self._model, self._optimizer, self._epoch, self._step, metrics, self._stop
        )
        for hook in hooks:
            hook(event)

    def _stop(self) -> None:
        self._should_stop = True

    def _agree_to_stop(self) -> bool:
        wishes = [self._should_stop, self._termination.is_requested]
        if self._worker.world_size > 1:
            wishes = self._worker.all_reduce(
                torch.tensor(wishes, dtype=torch.int32), "max"
            ).tolist()
        self._termination.is_requested |= bool(wishes[1])
        return any(wishes)

    def _status(self) -> Status:
        settings, last = self._settings, self._settings.step_limit
        with contextlib.suppress(TypeError):  # A loader of unknown length.
            last = min(last, -(-len(self._loader) // settings.accumulate) * settings.epoch_limit)
        latest = self._history[-1] if self._history else {}
        epoch = min(self._epoch + 1, settings.epoch_limit)
        return Status(int(epoch), self._step, int(last) if last < math.inf else None, latest)

    def _parts(self) -> dict[str, object]:
        parts = {"model": self._model, "optimizer": self._optimizer, "loader": self._loader}
        scheduler = {"scheduler": self._scheduler} if self._scheduler else {}
        return {"trainer": self, **parts, **scheduler}

    def _save(self) -> None:
        if self._settings.checkpoint:
            self._worker.save(self._settings.checkpoint, self._parts())

    def _resume(self) -> None:
        path = self._settings.checkpoint
        # If only some machines see the file, loading says so on all of them.
        if path and any(self._worker.all_gather(path.exists())):
            self._worker.load(path, self._parts())

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "step": self._step,
            "history": self._history,
            "sums": self._means.states(),
            "has_scheduler": self._scheduler is not None,
            "callbacks": {
                key: each.state_dict() for key, each in stateful(self._settings.callbacks).items()
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["has_scheduler"] and self._scheduler is None:
            raise CheckpointError("it was trained with a scheduler, and this fit has none")
        self._epoch, self._step, self._history = state["epoch"], state["step"], state["history"]
        self._means.restore(state["sums"])
        for key, callback in stateful(self._settings.callbacks).items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])


def stateful(callbacks: Iterable[object]) -> dict[str, Stateful]:
    """The callbacks that have a state, under keys that outlast the adding of other kinds."""
    seen: collections.Counter[str] = collections.Counter()
    keyed = {}
    for callback in callbacks:
        if isinstance(callback, Stateful):
            kind = type(callback).__name__
            keyed[f"{kind}/{seen[kind]}"] = callback
            seen[kind] += 1
    return keyed


def _checked(scheduler: object) -> LRScheduler:
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        raise ContractError(
            f"The scheduler factory returned {scheduler!r}, but it must return a scheduler that "
            "steps with no argument, as in lambda optimizer: StepLR(optimizer, 100). To follow "
            "a metric, use a callback."
        )
    return scheduler
