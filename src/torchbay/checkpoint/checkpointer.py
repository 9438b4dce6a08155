"""Saving and loading with all ranks agreed on the outcome."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.checkpoint import file
from torchbay.checkpoint.states import Stateful, fill, mismatches, on_host
from torchbay.core.messages import describe_error, did_you_mean, listed
from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError

_RESERVED = (file.VERSION_KEY, file.RUN_KEY)
_MOST_PROBLEMS_SHOWN = 10


# Any: each library has a shape of its own for its state.
class RandomState(Protocol):
    def state(self) -> dict[str, Any]: ...
    def restore(self, states: Sequence[dict[str, Any]], /) -> None: ...


@attrs.frozen
class Checkpointer:
    _ranks: Collectives
    _randomness: RandomState
    _scaler: Stateful | None

    def save(self, path: str | os.PathLike[str], contents: Mapping[str, object]) -> None:
        _require_keys(contents)
        is_main = self._ranks.is_main
        states = {
            key: on_host(each.state_dict() if isinstance(each, Stateful) else each, keep=is_main)
            for key, each in contents.items()
        }
        run = {
            "random": self._ranks.all_gather(self._randomness.state()),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "kinds": {key: kind for key, each in contents.items() if (kind := _kind(each))},
        }
        with self._agreed():
            if is_main:
                file.write(Path(path), {file.RUN_KEY: run, **states})

    # Any: a checkpoint holds whatever its writer put there.
    def load(self, path: str | os.PathLike[str], objects: Mapping[str, object]) -> dict[str, Any]:
        _require_keys(objects)
        targets = {
            key: each for key, each in objects.items() if isinstance(each, Stateful | Tensor)
        }
        with self._agreed():
            saved = file.read(Path(path))
            require_fit(Path(path), saved, objects)
        # Whether a state fits another kind of object shows only by trying, so those go first.
        large = {
            key for key, each in targets.items() if isinstance(each, nn.Module | Optimizer | Tensor)
        }
        with contextlib.ExitStack() as undo:
            with self._agreed():
                for key, target in targets.items():
                    if key not in large and isinstance(target, Stateful):
                        undo.callback(target.load_state_dict, copy.deepcopy(target.state_dict()))
                        _try_to_fill(path, key, target, saved[key])
            undo.pop_all()
        for key, target in targets.items():
            if key in large:
                fill(target, saved[key])

        run = saved[file.RUN_KEY]
        self._randomness.restore(run["random"])
        if self._scaler and run["scaler"]:
            self._scaler.load_state_dict(run["scaler"])
        return {key: each for key, each in saved.items() if key not in (*targets, *_RESERVED)}

    @contextlib.contextmanager
    def _agreed(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all."""
        try:
            yield
        except CheckpointError as error:
            self._ranks.all_gather(str(error))
            raise
        for rank, problem in enumerate(self._ranks.all_gather("")):
            if problem:
                raise CheckpointError(f"On rank {rank}: {problem}")


def require_fit(path: Path, saved: Mapping[str, Any], objects: Mapping[str, object]) -> None:
    problems = []
    for key, target in objects.items():
        kind, saved_kind = _kind(target), saved[file.RUN_KEY]["kinds"].get(key)
        if key not in saved:
            problems.append(f"{key!r} is not in the file.{did_you_mean(key, saved)}")
        elif kind and saved_kind and kind != saved_kind:
            problems.append(f"{key!r}: this is {kind}, but the file has the state of {saved_kind}")
        else:
            problems += (f"{key!r}: {problem}" for problem in mismatches(target, saved[key]))
    if problems:
        more = len(problems) - _MOST_PROBLEMS_SHOWN
        shown = problems[:_MOST_PROBLEMS_SHOWN] + ([f"and {more} more"] if more > 0 else [])
        headline = (
            f"{path} does not fit, so nothing was loaded. Build the objects as they were saved"
        )
        raise CheckpointError(listed(headline, shown))


def _kind(owner: object) -> str | None:
    """The name of torch's own class behind an optimizer or scheduler, which accept any state."""
    if not isinstance(owner, Optimizer | LRScheduler):
        return None
    return next(
        each.__name__ for each in type(owner).__mro__ if each.__module__.startswith("torch.optim")
    )


def _try_to_fill(path: object, key: str, target: Stateful, state: object) -> None:
    try:
        fill(target, state)
    except Exception as error:
        raise CheckpointError(
            f"{key!r} of {path} does not fit the {type(target).__name__} given "
            f"({describe_error(error)}), so nothing was loaded. Build it as it was saved."
        ) from error


def _require_keys(contents: object) -> None:
    if not isinstance(contents, Mapping):
        raise CheckpointError(
            f"A checkpoint's contents are a mapping, not a {type(contents).__name__}. "
            'Name each part, as in {"model": model}.'
        )
    for key in contents:
        if not isinstance(key, str) or key in _RESERVED:
            raise CheckpointError(
                f"{key!r} cannot be a key of a checkpoint: keys are strings other than "
                f"{' and '.join(map(repr, _RESERVED))}. Choose another."
            )
