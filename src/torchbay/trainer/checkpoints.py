"""Saving a fit, unless it has diverged, and resuming it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.checkpoint import storage
from torchbay.checkpoint.locks import lock_folder
from torchbay.distributed.dtensors import is_sharded
from torchbay.engine.worker import Worker
from torchbay.errors import CheckpointError, TorchbayError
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
        are_finite = torch.stack(flags).tolist() if flags else []
        return {
            name: each
            for (name, each), is_finite in zip(tensors.items(), are_finite, strict=True)
            if not (is_finite or each.isfinite().all())
        }


# Not the 8-bit types, which lack the operators and are not trained.
_CHECKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
