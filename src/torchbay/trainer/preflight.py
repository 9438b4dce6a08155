"""Refusing a call of the Trainer before anything is started or changed."""

import os
from pathlib import Path

from torch import nn

from torchbay.checkpoint import file
from torchbay.checkpoint.checkpointer import require_fit
from torchbay.data.sources import require_loader
from torchbay.engine.models import require_module
from torchbay.engine.optimizers import require_factory
from torchbay.errors import CheckpointError, ContractError, MisconfigurationException
from torchbay.trainer.loop import Recipe
from torchbay.trainer.settings import Settings


def check_pass(model: object, loader: object, step: object) -> None:
    require_module(model)
    require_loader(loader)
    _require_function("step", step, "lambda model, batch: ...")


def check_fit(settings: Settings, model: nn.Module, recipe: Recipe, *, is_launching: bool) -> None:
    check_pass(model, recipe.train_loader, recipe.step)
    require_factory(recipe.optimizer)
    if recipe.val_loader is not None:
        require_loader(recipe.val_loader)
    if recipe.scheduler is not None:
        _require_function("scheduler", recipe.scheduler, "lambda optimizer: StepLR(optimizer, 100)")

    path = settings.checkpoint
    if path is None:
        if recipe.resume:
            raise MisconfigurationException(
                "resume=True needs a place to resume from. Pass checkpoint_dir to the Trainer."
            )
        return
    _require_writable(path.parent)
    if path.exists() and not recipe.resume:
        raise CheckpointError(
            f"{path} exists, and a new fit never overwrites a checkpoint. Pass resume=True to go "
            "on from it, or choose another checkpoint_dir."
        )
    if path.exists() and is_launching:  # In a worker this would come back as a WorkerError.
        require_fit(path, file.read(path), {"model": model, "trainer": None})


def _require_function(name: str, value: object, example: str) -> None:
    if not callable(value):
        raise ContractError(f"{name}={value!r}: this must be a function, as in {example}.")


def _require_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise CheckpointError(
            f"checkpoint_dir={str(folder)!r} cannot be written: {nearest} is not a folder with "
            "permission to write. Choose another."
        )
