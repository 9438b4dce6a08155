"""`Trainer`: fit, evaluate and predict on any backend."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.core.options import flag, positive_number, whole_number
from torchbay.core.registry import Registry
from torchbay.engine.model_engine import ModelEngine, ModelRun
from torchbay.engine.models import require_module
from torchbay.engine.optimizers import OptimizerFactory
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument
from torchbay.strategies.choice import StrategyArgument
from torchbay.trainer import passes, preflight
from torchbay.trainer.events import Callback, checked_callbacks
from torchbay.trainer.loop import Fit, Recipe
from torchbay.trainer.metrics import StepOutput
from torchbay.trainer.settings import Settings

M = TypeVar("M", bound=nn.Module)
R = TypeVar("R")


class Trainer:
    """A training loop for any ``nn.Module``. Options that are not listed are those of `Engine`.

    :param max_epochs: A fit ends at the first limit that it reaches. With none it is one epoch.
    :param max_steps: Counts optimizer steps, across resumes.
    :param accumulate_grad_batches: The batches in each optimizer step.
    :param gradient_clip_val: The most that the gradients' total norm may be.
    :param sync_batchnorm: Whether batch statistics span all ranks.
    :param checkpoint_dir: Where ``last.pt`` is written: after each epoch, at a limit, on SIGTERM.
    :param checkpoint_every: Also write it after every so many optimizer steps.
    :param callbacks: Objects with any of the methods of `OnFitStart`, `OnStepEnd`, `OnEpochEnd`.
    :param progress: Whether to show a bar, where standard error is a terminal.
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
    ) -> None:
        self._settings = Settings(
            max_epochs=_optional(whole_number, "max_epochs", max_epochs),
            max_steps=_optional(whole_number, "max_steps", max_steps),
            accumulate=whole_number("accumulate_grad_batches", accumulate_grad_batches),
            max_norm=_optional(positive_number, "gradient_clip_val", gradient_clip_val),
            sync_batchnorm=flag("sync_batchnorm", sync_batchnorm),
            checkpoint=_optional(_last_checkpoint, "checkpoint_dir", checkpoint_dir),
            checkpoint_every=_optional(whole_number, "checkpoint_every", checkpoint_every),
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
        self._worker: Worker | None = None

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
        return (self._worker or self._engine).device

    @property
    def rank(self) -> int:
        """In a run, this worker's rank. Outside one, torchrun's, or 0."""
        return (self._worker or self._engine).rank

    @property
    def local_rank(self) -> int:
        """As `rank`, on this machine."""
        return (self._worker or self._engine).local_rank

    @property
    def world_size(self) -> int:
        """In a run, the number of workers. Outside one, the number of devices on all machines."""
        return (self._worker or self._engine).world_size

    # Any, in the three methods: a DataLoader does not know the type of its batches.
    def fit(
        self,
        model: M,
        train_loader: Iterable[object],
        val_loader: Iterable[object] | None = None,
        *,
        step: Callable[[M, Any], StepOutput],
        optimizer: OptimizerFactory[Optimizer],
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        resume: bool = False,
    ) -> list[dict[str, float]]:
        """Train `model` in place, and return each epoch's means: ``"train/loss"``, ``"val/loss"``.

        ``step(model, batch)`` returns the loss, or a mapping with ``"loss"`` and other scalars,
        each a mean over the batch. `optimizer` is a factory that takes the parameters, and
        `scheduler` one that takes the optimizer; it steps after each optimizer step. With
        `resume`, the fit goes on from ``last.pt`` if there is one.
        """
        recipe = Recipe(
            train_loader, val_loader, step, optimizer, scheduler, flag("resume", resume)
        )
        settings = self._settings
        require_module(model)
        preflight.check_fit(settings, model, recipe, is_launching=self.num_devices > 1)
        return self._run(
            model,
            lambda run: Fit(run, settings, recipe).run(),
            changes=[model, *settings.callbacks],
            defers_sigterm=settings.checkpoint is not None,
        )

    def evaluate(
        self, model: M, loader: Iterable[object], *, step: Callable[[M, Any], StepOutput]
    ) -> dict[str, float]:
        """The means of what `step` returns, with every sample counted once."""
        preflight.check_pass(model, loader, step)

        def job(run: ModelRun) -> dict[str, float]:
            worker, own = run.worker, run.worker.prepare(run.model).eval()
            return passes.evaluate(worker, own, passes.prepared(worker, loader), step)

        return self._run(model, job)

    def predict(
        self, model: M, loader: Iterable[object], *, step: Callable[[M, Any], object]
    ) -> Any:
        """What `step` returns, on the host, joined in the order of the data set.

        Tensors are joined along their first dimension, also inside tuples and mappings.
        """
        preflight.check_pass(model, loader, step)

        def job(run: ModelRun) -> object:
            worker, own = run.worker, run.worker.prepare(run.model).eval()
            return passes.predict(worker, own, passes.prepared(worker, loader), step)

        return self._run(model, job)

    def _run(
        self,
        model: nn.Module,
        job: Callable[[ModelRun], R],
        *,
        changes: Sequence[object] = (),
        defers_sigterm: bool = False,
    ) -> R:
        def in_worker(run: ModelRun) -> R:
            self._worker = run.worker
            try:
                if setup := self._engine.hooks.setup:
                    setup(self)
                return job(run)
            finally:
                self._worker = None

        return self._engine.run(model, in_worker, changes=changes, defers_sigterm=defers_sigterm)


def _optional(check: Callable[[str, object], R], name: str, value: object) -> R | None:
    return None if value is None else check(name, value)


def _last_checkpoint(name: str, folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise MisconfigurationException(f"{name}={folder!r}: this must name a folder. Pass a path.")
    return Path(folder).expanduser().absolute() / "last.pt"
