"""`Trainer`: fit, evaluate and predict on any backend."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.core.options import flag, positive_number
from torchbay.core.registry import Registry
from torchbay.engine.models import move_model
from torchbay.engine.optimizers import OptimizerFactory
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, MisconfigurationException, WorkerError
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument
from torchbay.strategies.choice import StrategyArgument
from torchbay.trainer import preflight
from torchbay.trainer.callbacks.events import Callback, checked_callbacks
from torchbay.trainer.callbacks.monitor import checked_name
from torchbay.trainer.loop import Fit
from torchbay.trainer.metrics import StepOutput
from torchbay.trainer.model_state import borrowed
from torchbay.trainer.passes import Evaluator, prepare
from torchbay.trainer.paths import checked_path
from torchbay.trainer.running import ModelEngine, ModelRun
from torchbay.trainer.settings import (
    ComputeMetrics,
    Length,
    Loader,
    Pass,
    Recipe,
    Settings,
    count,
    last_checkpoint,
    optional,
)

M = TypeVar("M", bound=nn.Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it pairs with M
R = TypeVar("R")


class Trainer:
    """A training loop for any ``nn.Module``. Options that are not listed are those of `Engine`.

    :param max_epochs: A fit ends at the first limit that it reaches. With no limit, it runs one
        epoch.
    :param max_steps: Counts optimizer steps, across resumes.
    :param accumulate_grad_batches: The number of batches in each optimizer step.
    :param gradient_clip_val: The maximum total norm of the gradients.
    :param sync_batchnorm: Whether batch statistics span all ranks.
    :param checkpoint_dir: Where ``last.pt`` is written: after each epoch, at a limit, on SIGTERM.
    :param checkpoint_every: Also write it every n optimizer steps.
    :param callbacks: Objects with any of the methods of `OnFitStart`, `OnStepEnd`,
        `OnValidationEnd`, `OnEpochEnd` and `OnFitEnd`.
    :param progress: Whether to show a bar, in a terminal or a notebook.
    :param validate_every: Also validate every n optimizer steps.
    :param limit_val_batches: The maximum number of batches per device in a fit's validation.
    :param shard: ``True`` splits every loader among the ranks, and ``False`` means that each rank
        has its own shard already. By default a loader is split if it gives the same batches on all
        ranks, and is refused if it does not.
    :param val_shard: Takes the place of `shard` in validation, `evaluate` and `predict`.
    :param sharded_checkpoints: Whether a checkpoint is a folder to which each rank writes its
        shard.
    """

    def __init__(
        self,
        *,
        accelerator: AcceleratorArgument = "auto",
        devices: DevicesArgument = "auto",
        strategy: StrategyArgument = "auto",
        precision: str | int = "32-true",
        max_epochs: int | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        sync_batchnorm: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        timeout: float = 1800,
        registry: Registry[Accelerator] | None = None,
        validate_every: int | None = None,
        limit_val_batches: int | None = None,
        shard: bool | None = None,
        sharded_checkpoints: bool = False,
        val_shard: bool | None = None,
    ) -> None:
        self._settings = Settings(
            max_epochs=optional(count, "max_epochs", max_epochs),
            max_steps=optional(count, "max_steps", max_steps),
            accumulate=count("accumulate_grad_batches", accumulate_grad_batches),
            max_norm=optional(positive_number, "gradient_clip_val", gradient_clip_val),
            sync_batchnorm=flag("sync_batchnorm", sync_batchnorm),
            validate_every=optional(count, "validate_every", validate_every),
            limit_val_batches=optional(count, "limit_val_batches", limit_val_batches),
            shard=optional(flag, "shard", shard),
            val_shard=shard if val_shard is None else flag("val_shard", val_shard),
            checkpoint=optional(last_checkpoint, "checkpoint_dir", checkpoint_dir),
            checkpoint_every=optional(count, "checkpoint_every", checkpoint_every),
            sharded_checkpoints=flag("sharded_checkpoints", sharded_checkpoints),
            callbacks=checked_callbacks(callbacks),
            progress=flag("progress", progress),
        )
        self._engine = ModelEngine(
            accelerator=accelerator,
            devices=devices,
            strategy=strategy,
            precision=precision,
            seed=seed,
            timeout=timeout,
            registry=registry,
        )
        #: The run under way in this process.
        self._current: ModelRun | None = None
        #: The caller's model, of which that run may train a copy.
        self._given: nn.Module | None = None
        #: The training loader, if that run is a fit.
        self._length: Length | None = None

    @property
    def accelerator(self) -> Accelerator:
        """The backend."""
        return self._engine.accelerator

    @property
    def parallel_devices(self) -> list[object]:
        """This machine's devices, as the backend gave them."""
        return self._engine.parallel_devices

    @property
    def num_devices(self) -> int:
        """How many devices this machine uses."""
        return self._engine.num_devices

    @property
    def device(self) -> torch.device:
        """In a run, this worker's device. Outside one, the first device of this process."""
        return self._place.device

    @property
    def rank(self) -> int:
        """In a run, this worker's rank. Outside one, the rank that torchrun gave it, or 0."""
        return self._place.rank

    @property
    def local_rank(self) -> int:
        """As `rank`, on this machine."""
        return self._place.local_rank

    @property
    def world_size(self) -> int:
        """In a run, the number of workers. Outside one, the number of devices on all machines."""
        return self._place.world_size

    @property
    def total_steps(self) -> int:
        """During a fit, as in a scheduler's factory: the optimizer step at which it will end."""
        if self._length is None:
            raise MisconfigurationException(
                "total_steps is known only during a fit. Read it in the scheduler's factory, as in "
                "scheduler=lambda optimizer: CosineAnnealingLR(optimizer, trainer.total_steps)."
            )
        return self._length.promise()

    # Any, in the three methods: a DataLoader does not know the type of its batches.
    def fit(
        self,
        model: M,
        train_loader: Loader,
        val_loader: Loader | Mapping[str, Loader] | None = None,
        *,
        step: Callable[[M, Any], StepOutput],
        optimizer: OptimizerFactory[O],
        scheduler: Callable[[O], LRScheduler] | None = None,
        resume: bool | str | os.PathLike[str] = False,
        val_step: Callable[[M, Any], StepOutput] | None = None,
        batch_weight: Callable[[Any], SupportsFloat] | None = None,
        compute_metrics: ComputeMetrics | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        monitor: str = "val/loss",
        initialize: Callable[[M], object] | None = None,
    ) -> list[dict[str, float]]:
        """Train `model` in place, and return each epoch's means: ``"train/loss"``, ``"val/loss"``.

        :param train_loader: An iterable of batches, or a function of the `Worker` that returns one.
        :param val_loader: The same, for validation after each epoch, or a mapping from names to
            several, whose metrics are then ``"val/NAME/loss"``.
        :param step: ``step(model, batch)`` returns the loss, or a mapping with ``"loss"`` and other
            scalars, each a mean over the batch.
        :param optimizer: A factory that takes the `Parameters`.
        :param scheduler: A factory that takes the optimizer. It may read `total_steps`.
        :param resume: A checkpoint to resume from. ``True`` means ``last.pt``, if there is one.
        :param val_step: Takes the place of `step` in validation.
        :param batch_weight: Returns the number of items that a batch's loss averages over, such as
            tokens, to use instead of its number of samples. It gets the batch on the host.
        :param compute_metrics: Gets the per-sample tensors that the validation step returned,
            concatenated as in `predict`, and returns a mapping from names to numbers.
        :param scheduler_interval: Whether the scheduler steps after each optimizer step or epoch.
        :param monitor: The metric that ``ReduceLROnPlateau`` gets after each validation.
        :param initialize: For a model built on the meta device: called once its tensors have been
            allocated. Without it, such a model must be resumed from a checkpoint.
        """
        if self._current is not None:
            raise MisconfigurationException(
                "fit was called inside a run of the same Trainer. A callback may call only "
                "evaluate and predict."
            )
        validation = None
        if val_loader is not None:
            validation = Pass(
                loader=val_loader,
                step=step if val_step is None else val_step,
                batch_weight=batch_weight,
                compute_metrics=compute_metrics,
            )
        elif val_step is not None or compute_metrics is not None:
            raise preflight.without_validation("val_step" if val_step else "compute_metrics")
        is_path = isinstance(resume, str | os.PathLike)
        recipe = Recipe(
            training=Pass(
                loader=train_loader,
                step=step,
                batch_weight=batch_weight,
                compute_metrics=compute_metrics,  # Training passes over the rows meant for it.
            ),
            validation=validation,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            monitor=checked_name(monitor),
            initialize=initialize,
            resume=checked_path("resume", resume) if is_path else flag("resume", resume),
        )
        settings = self._settings
        preflight.check_fit(settings, model, recipe, is_launching=self.num_devices > 1)

        def job(run: ModelRun) -> list[dict[str, float]]:
            loader = prepare(run.worker, recipe.training, settings.shard, settings.accumulate)
            self._length = Length(settings, loader)
            return Fit(run, settings, recipe, loader, self._length).run()

        try:
            return self._run(
                model,
                job,
                steps=[step, val_step],
                changes=[model, *settings.callbacks],
                defers_sigterm=settings.checkpoint is not None,
            )
        except WorkerError as error:
            if not isinstance(cause := error.__cause__, CheckpointError):
                raise
        raise cause  # The ranks agree on it, so it is no one worker's failure.

    def evaluate(
        self,
        model: M,
        loader: Loader,
        *,
        step: Callable[[M, Any], StepOutput],
        batch_weight: Callable[[Any], SupportsFloat] | None = None,
        compute_metrics: ComputeMetrics | None = None,
    ) -> dict[str, float]:
        """The means of what `step` returns, with every sample counted once. Options as for `fit`.

        A callback may call this and `predict` during a fit, if it does so on every rank.
        """
        job = Pass(
            loader=loader, step=step, batch_weight=batch_weight, compute_metrics=compute_metrics
        )
        return self._run_pass(model, job, Evaluator.evaluate)

    def predict(self, model: M, loader: Loader, *, step: Callable[[M, Any], object]) -> Any:
        """What `step` returns, on the host, concatenated in the order of the data set.

        Tensors are concatenated along their first dimension, even inside tuples and mappings.
        """
        return self._run_pass(model, Pass(loader=loader, step=step), Evaluator.predict)

    @property
    def _place(self) -> Worker | ModelEngine:
        return self._current.worker if self._current else self._engine

    def _run_pass(self, model: nn.Module, job: Pass, go: Callable[[Evaluator, nn.Module], R]) -> R:
        preflight.check_evaluation(model, job)
        shard, current = self._settings.val_shard, self._current
        if current is None:
            return self._run(
                model,
                lambda run: go(Evaluator(run, job, shard), run.worker.prepare(run.model)),
                steps=[job.step],
            )
        evaluator = Evaluator(current, job, shard)
        if model is current.model or model is self._given:
            return go(evaluator, current.model)
        # Such as an average of the weights. Preparing it might shard it for good.
        with borrowed(model):
            move_model(model, current.worker.device)
            return go(evaluator, model)

    def _run(
        self,
        model: nn.Module,
        job: Callable[[ModelRun], R],
        *,
        steps: Sequence[object],
        changes: Sequence[object] = (),
        defers_sigterm: bool = False,
    ) -> R:
        def in_worker(run: ModelRun) -> R:
            self._current, self._given = run, model
            try:
                if setup := self._engine.hooks.setup:
                    setup(self)
                return job(run)
            finally:
                self._current = self._given = self._length = None

        return self._engine.run(
            model, in_worker, changes=changes, steps=steps, defers_sigterm=defers_sigterm
        )
