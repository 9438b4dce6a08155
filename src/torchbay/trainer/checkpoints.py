"""Saving a fit, and resuming it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from torchbay.checkpoint import storage
from torchbay.checkpoint.locks import lock_folder
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError
from torchbay.trainer.divergence import DivergenceCheck
from torchbay.trainer.hyperparameters import rates, warn_of_changes
from torchbay.trainer.settings import Settings
from torchbay.trainer.state import FitState


class Checkpoints:
    """Every rank must call each method."""

    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        state: FitState,
        model: nn.Module,
        optimizer: Optimizer,
        others: Mapping[str, object],
    ) -> None:
        self._worker, self._settings = worker, settings
        self._state, self._optimizer = state, optimizer
        self._parts = {"trainer": state, "model": model, "optimizer": optimizer, **others}
        self._divergence = DivergenceCheck(worker, model)

    @contextlib.contextmanager
    def opened(self, resume: bool | Path) -> Iterator[None]:
        """Keep other jobs out of the folder, and load the checkpoint to go on from, if any."""
        worker, last = self._worker, self._settings.checkpoint
        with lock_folder(last.parent, worker) if last else contextlib.nullcontext():
            if isinstance(resume, Path):
                self._load(resume)
            # If only some machines see the file, loading says so on all of them.
            elif last and any(worker.all_gather(storage.exists(last))):
                if not resume:  # Another job has written it since the Trainer looked.
                    raise would_overwrite(last)
                self._load(last)
            self._divergence.start()
            yield

    def require_finite(self) -> None:
        self._divergence.require_finite(self._state.step)

    def save(self, path: Path) -> None:
        self.require_finite()
        self._worker.save(path, self._parts, sharded=self._settings.sharded_checkpoints)

    def save_last(self) -> None:
        if self._settings.checkpoint:
            self.save(self._settings.checkpoint)

    def _load(self, path: Path) -> None:
        given = self._state.hyperparameters or {}
        self._worker.load(path, self._parts)
        if self._worker.is_main:
            warn_of_changes(self._state.hyperparameters or rates(self._optimizer), given)


def would_overwrite(last: Path) -> CheckpointError:
    return CheckpointError(
        f"{last} exists, and a new fit never overwrites a checkpoint. Pass resume=True to continue "
        "from it, or choose another checkpoint_dir."
    )
