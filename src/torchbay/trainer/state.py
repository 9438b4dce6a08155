"""How far a fit has come, and saving and resuming it."""

import contextlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from torchbay.checkpoint import migrations, storage
from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.checkpointer import peek
from torchbay.checkpoint.locks import lock_folder
from torchbay.distributed.dtensors import is_sharded
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, TorchbayError
from torchbay.trainer.callbacks.dispatch import Dispatcher
from torchbay.trainer.metrics import Means
from torchbay.trainer.modes import TrainMode
from torchbay.trainer.options import Settings
from torchbay.trainer.passes import Evaluator
from torchbay.trainer.schedule import Schedule

_SAVED_AS_THEY_ARE = ("epoch", "step", "is_epoch_trained", "validated_at", "validation", "val_data")
# Not the 8-bit types, which lack the operators and are not trained.
_CHECKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)


@attrs.define(eq=False, slots=False)
class FitState:
    """Its own state is a checkpoint's ``trainer`` entry. Every rank must call each method."""

    #: Its state holds what differs between the ranks already, so only rank 0's is saved.
    gathers_its_state = True

    _worker: Worker
    _settings: Settings
    _model: nn.Module
    _loader: object
    _schedule: Schedule
    _evaluators: Mapping[str, Evaluator]
    _callbacks: Dispatcher

    def __attrs_post_init__(self) -> None:
        self.means = Means(self._worker)
        self.mode = TrainMode(self._model, self._schedule.optimizer)
        self.epoch = self.step = 0
        #: Whether all of the epoch's batches are done, and only its end is still to come.
        self.is_epoch_trained = False
        #: A row for each whole epoch.
        self.history: list[dict[str, float]] = []
        #: The step of the latest validation, its figures, and the data that they come from.
        self.validated_at = 0
        self.validation: dict[str, float] = {}
        self.val_data: dict[str, dict[str, Any]] | None = None  # Any: as `Evaluator` gives it.
        #: Whether ``last.pt`` is this run's.
        self.has_last = False
        # Tells this run's checkpoints from another's. Only rank 0's is used.
        self._run = uuid.uuid4().hex
        # All rows but the last, which callbacks may add to, as JSON lines. Saving thousands of
        # dicts after every epoch would cost more than the epoch.
        self._history_text = ""
        self._saved_options: dict[str, object] | None = None
        self._repeats_call = False
        self._masks: set[str] = set()

    @contextlib.contextmanager
    def opened(self, resume: bool | Path) -> Iterator[None]:
        """Keep other jobs out of the folder, and load the checkpoint to go on from, if any."""
        worker, last, schedule = self._worker, self._settings.last, self._schedule
        with lock_folder(last.parent, worker) if last else contextlib.nullcontext():
            # If only some machines see the file, loading says so on all of them.
            self.has_last = last is not None and any(worker.all_gather(storage.exists(last)))
            if last and self.has_last:
                with agreed(worker):
                    _require_same_run(last, resume)
            if path := resume if isinstance(resume, Path) else last if self.has_last else None:
                scheduler = worker.load(path, self._parts()).get("scheduler")
                steps = self.step if schedule.interval == "step" else self.epoch
                schedule.resume(self._saved_options, scheduler, steps)
            # Allow what is not finite by design, such as a mask of minus infinity.
            parameters = dict(self._model.named_parameters(remove_duplicate=False))
            self._masks = {
                name
                for name, tensor in self._not_finite().items()
                if name not in parameters or not tensor.isnan().any()
            }
            yield

    def end_epoch(self, row: dict[str, float]) -> None:
        self._history_text += _lines(self.history[-1:])
        self.history.append(row)
        self.means.clear()
        self.epoch, self.is_epoch_trained = self.epoch + 1, False

    def save(self, path: Path, *, repeats_call: bool = False) -> None:
        """With `repeats_call`, a resumed fit calls the callback that is running again."""
        self.require_finite()
        if self._evaluators and all(each.samples is not None for each in self._evaluators.values()):
            self.val_data = {name: each.data() for name, each in self._evaluators.items()}
        self._repeats_call, scheduler = repeats_call, self._schedule.scheduler
        parts = self._parts() | ({"scheduler": scheduler} if scheduler else {})
        self._worker.save(path, parts, sharded=self._settings.sharded_checkpoints)

    def save_last(self) -> None:
        if self._settings.last:
            self.save(self._settings.last, repeats_call=True)
            self.has_last = True

    def require_finite(self) -> None:
        """It reads from the device once. If any rank has diverged, all raise."""
        own = [name for name in self._not_finite() if name not in self._masks]
        if names := [name for theirs in self._worker.all_gather(own[:1]) for name in theirs]:
            raise TorchbayError(
                f"Training has diverged: after step {self.step}, {names[0]} holds NaN or infinity. "
                "These weights were not saved, so any earlier checkpoint is intact. Look for a "
                "bad batch, lower the learning rate, or set gradient_clip_val."
            )

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self._run,
            **{name: getattr(self, name) for name in _SAVED_AS_THEY_ARE},
            "history": self._history_text + _lines(self.history[-1:]),
            "hyperparameters": self._schedule.options,
            "modes": self.mode.state(),
            "sums": self.means.states(),
            **self._callbacks.state(repeats_call=self._repeats_call),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrations.trainer_state(state)
        self._run = (self.has_last and state["run"]) or self._run  # Elsewhere, it is a fork.
        for name in _SAVED_AS_THEY_ARE:
            setattr(self, name, state[name])
        self.history = [json.loads(line) for line in state["history"].splitlines()]
        self._history_text, self._saved_options = (
            _lines(self.history[:-1]),
            state["hyperparameters"],
        )
        self.mode.restore(state["modes"])
        self.means.restore(state["sums"])
        self._callbacks.restore(state)

    def _parts(self) -> dict[str, object]:
        optimizer = self._schedule.optimizer
        return {
            "trainer": self,
            "model": self._model,
            "optimizer": optimizer,
            "loader": self._loader,
        }

    @torch.no_grad()
    def _not_finite(self) -> dict[str, Tensor]:
        # Not the parameters: under some strategies only the state dict has their values.
        tensors = {
            name: each.to_local() if is_sharded(each) else each
            for name, each in self._model.state_dict().items()
            if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and not each.is_meta
            if each.layout == torch.strided and each.dtype in _CHECKED and not each.is_nested
        }
        # A finite sum has only finite terms, and takes a twentieth of the time of asking each.
        flags = [each.sum().isfinite().to(self._worker.device) for each in tensors.values()]
        are_finite = torch.stack(flags).cpu().tolist() if flags else []
        return {
            name: each
            for (name, each), is_finite in zip(tensors.items(), are_finite, strict=True)
            if not (is_finite or each.isfinite().all())
        }


def _require_same_run(last: Path, resume: bool | Path) -> None:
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


def _lines(rows: list[dict[str, float]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
