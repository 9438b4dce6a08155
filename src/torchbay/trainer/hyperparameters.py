"""Noticing that a resumed fit was given other hyperparameters than its checkpoint holds."""

import collections
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.core.messages import short_repr, warn


def hyperparameters(optimizer: Optimizer, scheduler: LRScheduler | None) -> dict[str, object]:
    """The plain options of both, by a name for messages. Call it before the first step."""
    found = rates(optimizer)
    for at, group in enumerate(optimizer.param_groups):
        found |= {
            f"{name} of group {at}": value
            for name, value in group.items()
            if _is_plain(value) and name not in ("lr", "initial_lr")
        }
    if scheduler is not None:
        found.update(_scheduler_options(scheduler.state_dict(), "the scheduler"))
    return found


def rates(optimizer: Optimizer) -> dict[str, object]:
    """Each group's learning rate, before any scheduler changed it."""
    return {
        f"lr of group {at}": float(group.get("initial_lr", group["lr"]))
        for at, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }


def warn_of_changes(saved: Mapping[str, object], given: Mapping[str, object]) -> None:
    changes = [
        f"{name} is {short_repr(saved[name])} instead of {short_repr(value)}"
        for name, value in given.items()
        if saved.get(name, value) != value
    ]
    if changes:
        warn(
            f"A resumed fit keeps the settings in its checkpoint: {'; '.join(changes[:5])}. To "
            "change them, load only the weights and start a new fit. Without a scheduler, you can "
            "also set event.optimizer's options in a callback's on_fit_start."
        )


# Any: a state holds whatever its owner put there.
def _scheduler_options(state: Mapping[str, Any], owner: str) -> Iterator[tuple[str, object]]:
    for name, value in state.items():
        if name == "_schedulers" and isinstance(value, list):  # SequentialLR, ChainedScheduler
            for at, inner in enumerate(value):
                if isinstance(inner, Mapping):
                    yield from _scheduler_options(inner, f"{owner}'s part {at}")
        elif name.lstrip("_") == "milestones" and isinstance(value, Collection):
            steps = value.elements() if isinstance(value, collections.Counter) else value
            if _is_plain(milestones := tuple(steps)):
                yield f"{owner}'s milestones", milestones
        elif _is_plain(value) and not name.startswith("_"):
            yield f"{owner}'s {name}", value


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(type(each) in (int, float) for each in value)
    return value is None or type(value) in (bool, int, float, str)
