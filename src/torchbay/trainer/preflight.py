"""Validating the arguments of a Trainer call, before anything is started or changed."""

from pathlib import Path

from torch import nn

from torchbay.checkpoint import storage
from torchbay.checkpoint.checkpointer import require_loadable
from torchbay.core.messages import short_repr
from torchbay.data.kinds import is_loader_function, require_loader
from torchbay.data.weights import require_batch_weight
from torchbay.engine.models import require_module
from torchbay.engine.optimizers import require_factory
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.trainer.checkpoints import require_same_run
from torchbay.trainer.paths import require_writable
from torchbay.trainer.settings import Pass, Recipe, Settings, named_passes

_EXAMPLES = {
    "step": "lambda model, batch: ...",
    "val_step": "lambda model, batch: ...",
    "scheduler": "lambda optimizer: StepLR(optimizer, 100)",
    "compute_metrics": "lambda outputs: {'f1': ...}",
    "initialize": "lambda model: model.reset_parameters()",
}


def check_evaluation(model: nn.Module, job: Pass) -> None:
    require_module(model)
    _check_pass(job, "step")
    if _is_on_meta(model):
        raise MisconfigurationException(
            "The model is on the meta device, so it has no weights. Load them first."
        )


def check_fit(settings: Settings, model: nn.Module, recipe: Recipe, *, is_launching: bool) -> None:
    require_module(model)
    _check_pass(recipe.training, "step")
    require_factory(recipe.optimizer)
    if recipe.validation is not None:
        for each in named_passes(recipe.validation).values():
            _check_pass(each, "val_step")
    elif settings.validate_every:
        raise without_validation("validate_every")
    _check_optional_functions(scheduler=recipe.scheduler, initialize=recipe.initialize)
    interval: object = recipe.scheduler_interval
    if not isinstance(interval, str) or interval not in ("step", "epoch"):
        raise MisconfigurationException(
            f"scheduler_interval={short_repr(interval)} is unknown. Pass 'step' or 'epoch'."
        )
    if _is_on_meta(model) and settings.checkpoint is None:
        raise MisconfigurationException(
            "The model is on the meta device, so fit trains a copy of it, whose weights are kept "
            "only in checkpoints. Pass checkpoint_dir to the Trainer."
        )
    resumed = _check_files(settings.checkpoint, recipe.resume)
    if resumed and is_launching:  # Before the other ranks are started.
        require_loadable(resumed, {"model": model, "trainer": None})


def without_validation(name: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{name} is for validation, but this fit has no val_loader. Pass one, or leave {name} out."
    )


def _check_files(last: Path | None, resume: bool | Path) -> Path | None:
    """The checkpoint that the fit will resume from, if any."""
    if last is not None:
        require_writable("checkpoint_dir", last.parent)
    if last is not None and storage.exists(last):
        require_same_run(last, resume)
    if isinstance(resume, Path):
        return resume
    if last is None and resume:
        raise MisconfigurationException(
            "resume=True needs a checkpoint_dir to resume from. Pass one to the Trainer, or pass "
            "the path of a checkpoint as resume."
        )
    return last if last is not None and storage.exists(last) else None


def _check_pass(job: Pass, step_name: str) -> None:
    if not is_loader_function(job.loader):
        require_loader(job.loader)
    _require_function(step_name, job.step)
    require_batch_weight(job.batch_weight)
    _check_optional_functions(compute_metrics=job.compute_metrics)


def _check_optional_functions(**given: object) -> None:
    for name, value in given.items():
        if value is not None:
            _require_function(name, value)


def _require_function(name: str, value: object) -> None:
    if not callable(value):
        raise ContractError(
            f"{name}={short_repr(value)}: this must be a function, as in {_EXAMPLES[name]}."
        )


def _is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in model.parameters())
