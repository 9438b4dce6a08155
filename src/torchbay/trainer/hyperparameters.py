"""Noticing that a resumed fit was given other hyperparameters than its checkpoint holds."""

from collections.abc import Mapping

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
        options = scheduler.state_dict().items()
        found |= {f"the scheduler's {k}": v for k, v in options if _is_plain(v) and k[0] != "_"}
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


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(type(each) in (int, float) for each in value)
    return type(value) in (int, float, str)
