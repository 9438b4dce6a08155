"""`Trainer`: fit, evaluate and predict on any backend."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.core.messages import short_repr
from torchbay.core.options import flag, positive_number
from torchbay.core.registry import Registry
from torchbay.data.kinds import is_loader_function, require_loader
from torchbay.data.weights import BatchWeight, require_batch_weight
from torchbay.engine.engine import make_plan
from torchbay.engine.models import move_model, require_module
from torchbay.engine.optimizers import OptimizerFactory, require_factory
from torchbay.errors import CheckpointError, MisconfigurationException, WorkerError
from torchbay.launch.joining import own_device
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument
from torchbay.strategies.choice import StrategyArgument
from torchbay.trainer import options
from torchbay.trainer.callbacks.events import Callback, checked_callbacks
from torchbay.trainer.callbacks.monitor import checked_name
from torchbay.trainer.loop import Fit
from torchbay.trainer.metrics import StepOutput
from torchbay.trainer.model_state import borrowed
from torchbay.trainer.options import ComputeMetrics, Loader, Settings, Step, optional_count
from torchbay.trainer.passes import Evaluator
from torchbay.trainer.running import ModelRun, is_on_meta, run_with
from torchbay.trainer.schedule import Length, Schedule

M = TypeVar("M", bound=nn.Module)
O = TypeVar("O", bound=Optimizer)  # noqa: E741 - it pairs with M
R = TypeVar("R")


class Trainer:
    """A training loop for any ``nn.Module``. Options that are not listed are those of `Engine`.

    :param max_epochs: A fit ends at the first limit that it reaches. With no limit, it runs one
        epoch.
    :param max_steps: Counts optimizer steps, across resumes.
    :param accumulate_grad_batches: The number of batches in each optimizer step. It gives the
        gradient of one batch that many times as large, except with dropout or batch statistics.
        Those that are left at the end of an epoch make a step too.
    :param gradient_clip_val: The maximum total norm of the gradients.
    :param sync_batchnorm: Whether batch statistics span all ranks.
    :param checkpoint_dir: Where ``last.pt`` is written: after each epoch, at a limit, on SIGTERM.
    :param checkpoint_every: Also write it every n optimizer steps.
    :param callbacks: Objects with any of the methods of `OnFitStart`, `OnStepEnd`,
        `OnValidationEnd`, `OnEpochEnd` and `OnFitEnd`.
    :param progress: Whether to show a bar on standard error, in a terminal or a notebook.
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
        self._accumulate = options.count("accumulate_grad_batches", accumulate_grad_batches)
        self._sync_batchnorm = flag("sync_batchnorm", sync_batchnorm)
        self._val_limit = optional_count("limit_val_batches", limit_val_batches)
        self._shard = None if shard is None else flag("shard", shard)
        self._val_shard = shard if val_shard is None else flag("val_shard", val_shard)
        if gradient_clip_val is not None:
            gradient_clip_val = positive_number("gradient_clip_val", gradient_clip_val)
        last = None
        if checkpoint_dir is not None:
            last = options.checked_path("checkpoint_dir", checkpoint_dir) / "last.pt"
        steps = optional_count("max_steps", max_steps)
        self._settings = Settings(
            epoch_limit=optional_count("max_epochs", max_epochs) or (math.inf if steps else 1),
            step_limit=steps or math.inf,
            max_norm=gradient_clip_val,
            validate_every=optional_count("validate_every", validate_every),
            last=last,
            checkpoint_every=optional_count("checkpoint_every", checkpoint_every),
            sharded_checkpoints=flag("sharded_checkpoints", sharded_checkpoints),
            callbacks=checked_callbacks(callbacks),
            progress=flag("progress", progress),
        )
        if checkpoint_every and not last:
            raise MisconfigurationException(
                f"checkpoint_every={checkpoint_every} needs a folder to write to. "
                "Pass checkpoint_dir too."
            )
        self._plan = make_plan(accelerator, devices, strategy, precision, seed, timeout, registry)
        #: The run under way in this process, and its length if it is a fit.
        self._current: ModelRun | None = None
        self._length: Length | None = None

    @property
    def accelerator(self) -> Accelerator:
        """The backend."""
        return self._plan.placement.accelerator

    @property
    def parallel_devices(self) -> list[object]:
        """This machine's devices, as the backend gave them."""
        return list(self._plan.placement.parallel_devices)

    @property
    def num_devices(self) -> int:
        """How many devices this machine uses."""
        return len(self.parallel_devices)

    @property
    def device(self) -> torch.device:
        """In a run, this worker's device. Outside one, the first device of this process."""
        if self._current:
            return self._current.worker.device
        return own_device(self._plan.devices, self.local_rank)

    @property
    def rank(self) -> int:
        """In a run, this worker's rank. Outside one, the rank that torchrun gave it, or 0."""
        place = self._current.worker if self._current else self._plan.cluster
        return place.rank if place else 0

    @property
    def local_rank(self) -> int:
        """As `rank`, on this machine."""
        place = self._current.worker if self._current else self._plan.cluster
        return (place.local_rank or 0) if place else 0

    @property
    def world_size(self) -> int:
        """In a run, the number of workers. Outside one, the number of devices on all machines."""
        return self._current.worker.world_size if self._current else self._plan.world_size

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
        :param val_step: Takes the place of `step` in validation. It need not return a loss.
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
        settings, val_loaders = self._settings, options.by_prefix(val_loader)
        _require_inputs(model, [train_loader, *val_loaders.values()], batch_weight)
        options.require_functions(step=step, val_step=val_step, compute_metrics=compute_metrics)
        options.require_functions(scheduler=scheduler, initialize=initialize)
        require_factory(optimizer)
        checked_name(monitor)
        if scheduler_interval not in ("step", "epoch"):
            raise MisconfigurationException(
                f"scheduler_interval={short_repr(scheduler_interval)} is unknown. Pass 'step' or "
                "'epoch'."
            )
        if not val_loaders and any((val_step, compute_metrics, settings.validate_every)):
            raise MisconfigurationException(
                "val_step, compute_metrics and validate_every are for validation, but this fit has "
                "no val_loader. Pass one, or leave them out."
            )
        is_path = isinstance(resume, str | os.PathLike)
        start = options.checked_path("resume", resume) if is_path else flag("resume", resume)
        if settings.last:
            options.require_writable("checkpoint_dir", settings.last.parent)
        elif start is True:
            raise MisconfigurationException(
                "resume=True needs a checkpoint_dir to resume from. Pass one to the Trainer, or "
                "pass the path of a checkpoint as resume."
            )
        elif is_on_meta(model):
            raise MisconfigurationException(
                "The model is on the meta device, so fit trains a copy of it, whose weights are "
                "kept only in checkpoints. Pass checkpoint_dir to the Trainer."
            )

        def job(run: ModelRun) -> list[dict[str, float]]:
            worker, judge = run.worker, step if val_step is None else val_step
            loader = worker.prepare_loader(
                train_loader,
                accumulate=self._accumulate,
                shard=self._shard,
                batch_weight=batch_weight,
            )
            self._length = length = Length(settings, loader, self._accumulate)
            evaluators = {
                prefix: Evaluator(
                    run,
                    each,
                    judge,
                    self._val_shard,
                    batch_weight,
                    compute_metrics,
                    self._val_limit,
                )
                for prefix, each in val_loaders.items()
            }
            _, built = worker.prepare(
                run.model, optimizer, sync_batchnorm=self._sync_batchnorm, initialize=initialize
            )
            schedule = Schedule(
                built, scheduler, scheduler_interval, monitor, length, validates=bool(evaluators)
            )
            return Fit(run, settings, loader, step, schedule, evaluators).run(start)

        try:
            return self._run(model, job, [step, val_step], settings)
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
        return self._run_pass(
            Evaluator.evaluate, model, loader, step, batch_weight, compute_metrics
        )

    def predict(self, model: M, loader: Loader, *, step: Callable[[M, Any], object]) -> Any:
        """What `step` returns, on the host, concatenated in the order of the data set.

        Tensors are concatenated along their first dimension, even inside tuples and mappings.
        """
        return self._run_pass(Evaluator.predict, model, loader, step)

    def _run_pass(
        self,
        method: Callable[[Evaluator, nn.Module], R],
        model: nn.Module,
        loader: Loader,
        step: Step,
        batch_weight: BatchWeight | None = None,
        compute_metrics: ComputeMetrics | None = None,
    ) -> R:
        _require_inputs(model, [loader], batch_weight)
        options.require_functions(step=step, compute_metrics=compute_metrics)
        if is_on_meta(model):
            raise MisconfigurationException(
                "The model is on the meta device, so it has no weights. Load them first."
            )

        def job(run: ModelRun, prepared: nn.Module) -> R:
            evaluator = Evaluator(run, loader, step, self._val_shard, batch_weight, compute_metrics)
            return method(evaluator, prepared)

        if (current := self._current) is None:
            return self._run(model, lambda run: job(run, run.worker.prepare(run.model)), [step])
        if model is current.model or model is current.given:
            return job(current, current.model)
        # Such as an average of the weights. Preparing it might shard it for good.
        with borrowed(model):
            move_model(model, current.worker.device)
            return job(current, model)

    def _run(
        self,
        model: nn.Module,
        job: Callable[[ModelRun], R],
        steps: Sequence[object],
        fit: Settings | None = None,
    ) -> R:
        def in_worker(run: ModelRun) -> R:
            self._current = run
            try:
                if setup := self._plan.backend.hooks.setup:
                    setup(self)
                return job(run)
            finally:
                self._current = self._length = None

        return run_with(self._plan, model, in_worker, steps, fit)


def _require_inputs(model: nn.Module, loaders: list[Loader], weight: BatchWeight | None) -> None:
    require_module(model)
    require_batch_weight(weight)
    for each in loaders:
        if not is_loader_function(each):
            require_loader(each)
