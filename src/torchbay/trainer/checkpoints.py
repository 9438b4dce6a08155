"""Saving a fit, unless it has diverged, and resuming it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from torchbay.checkpoint import storage
from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.checkpointer import peek
from torchbay.checkpoint.locks import lock_folder
from torchbay.distributed.dtensors import is_sharded
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, TorchbayError
from torchbay.trainer.passes import Validation
from torchbay.trainer.schedule import Schedule
from torchbay.trainer.settings import Settings
from torchbay.trainer.state import FitState


class Checkpoints:
    """Every rank must call each method."""

    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        state: FitState,
        schedule: Schedule,
        parts: Mapping[str, object],
        model: nn.Module,
        validation: Validation | None,
    ) -> None:
        self._validation = validation
        self._worker, self._settings, self._state, self._schedule = (
            worker,
            settings,
            state,
            schedule,
        )
        self._parts = {"trainer": state, "model": model, **parts}
        self._divergence = DivergenceCheck(worker, model)
        #: Whether ``last.pt`` is this run's.
        self.has_last = False

    @contextlib.contextmanager
    def opened(self, resume: bool | Path) -> Iterator[None]:
        """Keep other jobs out of the folder, and load the checkpoint to go on from, if any."""
        worker, last = self._worker, self._settings.checkpoint
        with lock_folder(last.parent, worker) if last else contextlib.nullcontext():
            # If only some machines see the file, loading says so on all of them.
            self.has_last = last is not None and any(worker.all_gather(storage.exists(last)))
            if last and self.has_last:
                with agreed(worker):  # Another job may have written it since the Trainer looked.
                    require_same_run(last, resume)
            if path := resume if isinstance(resume, Path) else last if self.has_last else None:
                self._load(path)
            self._divergence.start()
            yield

    def require_finite(self) -> None:
        self._divergence.require_finite(self._state.step)

    def save(self, path: Path) -> None:
        self.require_finite()
        if self._validation and self._validation.has_run:
            self._state.val_data = self._validation.data()
        scheduler = self._schedule.scheduler
        parts = self._parts | ({"scheduler": scheduler} if scheduler else {})
        self._worker.save(path, parts, sharded=self._settings.sharded_checkpoints)

    def save_last(self, *, owing_running_call: bool = False) -> None:
        if self._settings.checkpoint:
            self._state.owes_running_call = owing_running_call
            self.save(self._settings.checkpoint)
            self._state.owes_running_call, self.has_last = False, True

    def _load(self, path: Path) -> None:
        state, schedule, new_run = self._state, self._schedule, self._state.run
        others = self._worker.load(path, self._parts)
        steps = state.step if schedule.interval == "step" else state.epoch
        schedule.resume(state.options, others.get("scheduler"), steps)
        state.options = schedule.options
        state.run = (self.has_last and state.run) or new_run  # In another folder, it is a fork.


def require_same_run(last: Path, resume: bool | Path) -> None:
    """Refuse a fit that would overwrite another run's ``last.pt``."""
    if not resume:
        raise CheckpointError(
            f"{last} exists, and a new fit never overwrites a checkpoint. Pass resume=True to "
            "continue from it, or choose another checkpoint_dir."
        )
    if isinstance(resume, Path) and resume.resolve() != last.resolve():
        fits = (peek(each, "trainer") for each in (last, resume))
        own, theirs = (each.get("run") if isinstance(each, Mapping) else None for each in fits)
        if own is None or own != theirs:
            raise CheckpointError(
                f"{last} exists, and may be from another run than {resume}, so it is not "
                "overwritten. Move it away, choose another checkpoint_dir, or pass resume=True to "
                "continue from it."
            )


class DivergenceCheck:
    def __init__(self, worker: Worker, model: nn.Module) -> None:
        self._worker, self._model = worker, model
        self._allowed: set[str] = set()

    def start(self) -> None:
        """Allow what is not finite by design, such as a mask of minus infinity."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        self._allowed = {
            name
            for name, tensor in self._not_finite().items()
            if name not in parameters or not tensor.isnan().any()
        }

    def require_finite(self, step: int) -> None:
        """It reads from the device once. If any rank has diverged, all raise."""
        own = [name for name in self._not_finite() if name not in self._allowed]
        if names := [name for theirs in self._worker.all_gather(own[:1]) for name in theirs]:
            raise TorchbayError(
                f"Training has diverged: after step {step}, {names[0]} holds NaN or infinity. "
                "These weights were not saved, so any earlier checkpoint is intact. Look for a "
                "bad batch, lower the learning rate, or set gradient_clip_val."
            )

    @torch.no_grad()
    def _not_finite(self) -> dict[str, Tensor]:
        # Not the parameters: under some strategies only the state dict has their values.
        state = self._model.state_dict()
        tensors = {
            name: each.to_local() if is_sharded(each) else each
            for name, each in state.items()
            if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and not each.is_meta
            if each.layout == torch.strided and each.dtype in _CHECKED and not each.is_nested
        }
        device = self._worker.device
        # A finite sum has only finite terms, and takes a twentieth of the time of asking each.
        flags = [each.sum().isfinite().to(device) for each in tensors.values()]
        are_finite = torch.stack(flags).cpu().tolist() if flags else []
        return {
            name: each
            for (name, each), is_finite in zip(tensors.items(), are_finite, strict=True)
            if not (is_finite or each.isfinite().all())
        }


# Not the 8-bit types, which lack the operators and are not trained.
_CHECKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
