"""What a callback is, and what it is told."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import NoReturn, Protocol, SupportsFloat, TypeAlias, runtime_checkable

import attrs
from torch import nn
from torch.optim import Optimizer

from torchbay.core.contract import Contract
from torchbay.core.messages import listed, near_miss, short_repr, warn
from torchbay.distributed.collectives import as_float
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError
from torchbay.trainer.options import checked_path


class ReadOnlyMetrics(dict[str, float]):
    """A dict, so that trackers and ``json`` take it. Its copies are plain ones."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("event.metrics is read-only. Call event.log({name: value}) to add one.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        return dict, (dict(self),)


@attrs.frozen
class Event:
    """The argument of a callback's methods. Rank 0 calls yours, and each other rank a copy."""

    #: This worker.
    worker: Worker
    #: The model, as prepared.
    model: nn.Module
    #: Its optimizer.
    optimizer: Optimizer
    #: The epoch, from 0.
    epoch: int
    #: The optimizer steps so far, across resumes.
    step: int
    #: After an epoch, its row of the history. After a validation, its metrics, or the whole row
    #: if it ends an epoch. After a step, the means over this rank's batches in that step, with
    #: ``"train/lr"`` and ``"train/grad_norm"``: each is read from the device only if looked up.
    #: It is read-only.
    metrics: Mapping[str, float]
    _stop: Callable[[], None] = attrs.field(repr=False)
    _save: Callable[[Path], None] = attrs.field(repr=False)
    _log: Callable[[dict[str, float]], None] = attrs.field(repr=False)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add metrics to the history, for the loggers, and for whatever monitors them.

        Each is averaged over the ranks that log it. In ``on_step_end``, a name starts with
        ``train/``, and the history gets its mean over the epoch's steps.
        """
        given: object = metrics
        # A spreadsheet would take some other first characters for a formula.
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) and name[:1].isalnum() and name not in ("epoch", "step")
            for name in given
        ):
            raise ContractError(
                f"event.log({short_repr(given)}): this takes names and numbers, as in "
                "{'val/bleu': 0.5}. A name starts with a letter or a digit, and is not 'epoch' "
                "or 'step'."
            )
        self._log({name: as_float(name, value) for name, value in metrics.items()})

    def request_stop(self) -> None:
        """End the fit on all ranks, before its next step."""
        self._stop()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write a file that ``fit(resume=path)`` can resume from. Every rank must call this."""
        self._save(checked_path("path", path))


@runtime_checkable
class OnFitStart(Protocol):
    """A callback for the start of a fit."""

    def on_fit_start(self, event: Event, /) -> None:
        """Called before the first step, after any checkpoint has been loaded."""


@runtime_checkable
class OnStepEnd(Protocol):
    """A callback for each step."""

    def on_step_end(self, event: Event, /) -> None:
        """Called after each optimizer step."""


@runtime_checkable
class OnValidationEnd(Protocol):
    """A callback for each validation."""

    def on_validation_end(self, event: Event, /) -> None:
        """Called after each validation: at an epoch's end, and every ``validate_every`` steps."""


@runtime_checkable
class OnEpochEnd(Protocol):
    """A callback for each epoch."""

    def on_epoch_end(self, event: Event, /) -> None:
        """Called after each epoch's validation, even if a limit cut the epoch short."""


@runtime_checkable
class OnFitEnd(Protocol):
    """A callback for the end of a fit."""

    def on_fit_end(self, event: Event, /) -> None:
        """Called last, even after a failure, so it must make no collective call."""


Callback: TypeAlias = OnFitStart | OnStepEnd | OnValidationEnd | OnEpochEnd | OnFitEnd

HOOKS: dict[str, type] = {
    "on_fit_start": OnFitStart,
    "on_step_end": OnStepEnd,
    "on_validation_end": OnValidationEnd,
    "on_epoch_end": OnEpochEnd,
    "on_fit_end": OnFitEnd,
}


def checked_callbacks(callbacks: Iterable[Callback]) -> tuple[Callback, ...]:
    given: object = callbacks
    if not isinstance(given, Iterable):
        raise ContractError(
            f"callbacks={short_repr(given)}: this must be a list. Pass callbacks=[...]."
        )
    listing = tuple(callbacks)
    for callback in listing:
        problems = [
            problem
            for name, protocol in HOOKS.items()
            if hasattr(callback, name)
            for problem in Contract(protocol).problems(callback, is_class=False)
        ]
        absent = [name for name in HOOKS if not hasattr(callback, name)]
        if len(absent) == len(HOOKS):
            problems.append(f"it has none of the methods {', '.join(HOOKS)}: define one")
        if problems:
            raise ContractError(
                listed(f"{short_repr(callback)} is not a callback", dict.fromkeys(problems))
            )
        _warn_of_unknown_hooks(callback, absent)
    return listing


def _warn_of_unknown_hooks(callback: object, absent: Collection[str]) -> None:
    for name in dir(callback):
        unknown = f"{type(callback).__name__}.{name} is never called."
        if name in HOOKS:
            continue
        if meant := near_miss(name, absent):
            warn(f"{unknown} Did you mean {meant!r}?")
        elif name.startswith("on_") and inspect.isroutine(
            inspect.getattr_static(callback, name, 0)
        ):
            warn(f"{unknown} The Trainer calls only these: {', '.join(HOOKS)}.")
