"""The optimizer's options and its scheduler: when that steps, and what a resume makes of both."""

import collections
import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchbay.core.messages import describe_error, short_repr, warn
from torchbay.distributed.digests import digest
from torchbay.errors import CheckpointError, ContractError, MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import BuiltIn, is_from_training, monitored_value
from torchbay.trainer.options import Settings

#: What a scheduler changes as it goes, among the entries of its state that look like options.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "_step_count", "_last_lr"}
_EPOCH = "the steps in an epoch"
_PROBED_STEPS = (0, 1, *(round(1.5**power) for power in range(2, 40)))


@attrs.define(slots=False)
class Length:
    """How many optimizer steps a fit has."""

    _settings: Settings
    _loader: Sized
    _accumulate: int
    #: What the script has been told, unless ``max_steps`` alone makes that true.
    promised: int | None = None

    @functools.cached_property
    def of_epoch(self) -> int | None:
        try:
            return -(-len(self._loader) // self._accumulate)
        except TypeError:  # A loader of unknown length.
            return None

    @property
    def total(self) -> int | None:
        """The step at which a limit ends the fit; ``None`` if that is not known."""
        steps, settings = self.of_epoch, self._settings
        by_epochs = math.inf if steps is None else steps and steps * settings.epoch_limit
        total = min(settings.step_limit, by_epochs)
        return int(total) if total < math.inf else None

    def promise(self) -> int:
        if (total := self.total) is None:
            raise MisconfigurationException(
                "total_steps is not known, because the training loader has no length. Pass "
                "max_steps to the Trainer."
            )
        self.promised = total if self._settings.epoch_limit < math.inf else None
        return total


class Plateau(BuiltIn):
    """Steps ``ReduceLROnPlateau``. It is a callback, as its metric may come from another one."""

    def __init__(self, scheduler: ReduceLROnPlateau, monitor: str, *, validates: bool) -> None:
        if not validates and monitor == "val/loss":
            raise ContractError(
                "ReduceLROnPlateau steps with monitor='val/loss', but this fit has no val_loader. "
                "Pass one, or pass monitor='train/loss'."
            )
        self._scheduler, self.monitor = scheduler, monitor
        self._is_by_epoch = is_from_training(monitor) or not validates

    def on_validation_end(self, event: Event) -> None:
        if not self._is_by_epoch:
            self._step(event)

    def on_epoch_end(self, event: Event) -> None:
        if self._is_by_epoch:
            self._step(event)

    def forget_scores(self, event: Event | None = None) -> None:
        self._scheduler.best, self._scheduler.num_bad_epochs = self._scheduler.mode_worse, 0

    def _step(self, event: Event) -> None:
        self._scheduler.step(monitored_value("ReduceLROnPlateau", self.monitor, event.metrics))


class Schedule:
    """Create it before the optimizer's first step, and before a checkpoint is loaded."""

    def __init__(
        self,
        optimizer: Optimizer,
        factory: Callable[[Any], LRScheduler] | None,  # Any: `fit` has checked the optimizer.
        interval: str,
        monitor: str,
        length: Length,
        *,
        validates: bool,
    ) -> None:
        self.optimizer, self._has_stepped = optimizer, False
        scheduler = factory(optimizer) if factory else None
        if factory and not isinstance(scheduler, LRScheduler):
            raise ContractError(
                f"The scheduler factory returned {short_repr(scheduler)}, but it must return an "
                "LRScheduler, as in lambda optimizer: StepLR(optimizer, 100)."
            )
        self.scheduler = scheduler
        #: The ``total_steps`` that the factories have read, if the loader could prove it wrong.
        self.promised, self.total = length.promised, length.total
        self.plateau = None
        if isinstance(scheduler, ReduceLROnPlateau):
            self.plateau = Plateau(scheduler, monitor, validates=validates)
        #: When the loop has to call `advance`.
        self.interval = interval if scheduler and not self.plateau else None
        self._groups = [copy.deepcopy(_options_of(each)) for each in optimizer.param_groups]
        #: What the script has asked for, by name. A checkpoint holds it for comparison.
        self.options = _named(self._groups, self._state())
        self.options[_EPOCH] = length.of_epoch
        self.options["the schedule"] = scheduler and (
            f"{type(scheduler).__name__} by {self.interval or monitor}"
        )
        if scheduler:
            self.options["the scheduler's functions"] = digest([*_function_values(scheduler)])

    def advance(self) -> None:
        assert self.scheduler is not None
        if self._has_stepped:
            self.scheduler.step()
            return
        self._has_stepped = True
        # Loss scaling often skips the first step, which torch takes for calls in the wrong order.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            self.scheduler.step()

    # Any, here and below: a state holds whatever its owner put there.
    def resume(
        self, options: Mapping[str, Any] | None, state: dict[str, Any] | None, steps: int
    ) -> None:
        """Go on from a scheduler's saved `state`, but with any option that the script has changed.

        The optimizer has been loaded. `options` are the saved run's, if the checkpoint has them.
        """
        groups, scheduler = self.optimizer.param_groups, self.scheduler
        before = options or _named([_options_of(each) for each in groups], state)
        changed = {name for name, now in self.options.items() if before.get(name, now) != now}
        if _EPOCH in changed and self.promised:
            raise CheckpointError(
                f"An epoch had {before[_EPOCH]} steps and now has {self.options[_EPOCH]}, so the "
                f"resumed fit would not end at total_steps={self.promised}. Pass max_steps in "
                "place of max_epochs."
            )
        changed.discard(_EPOCH)
        if options is None and changed and not (scheduler or state):
            warn(
                f"The optimizer goes on with the saved {', '.join(sorted(changed))}, because this "
                "checkpoint does not say whether a callback or the script has changed that. "
                "Changes that you make after the next save will take effect."
            )
            return
        if _keys(state) != _keys(self._state()) or (changed and self.interval):
            self._replay(steps, changed)
            return
        if scheduler and state:
            self._load(scheduler, state, changed)
        for at, (group, given) in enumerate(zip(groups, self._groups, strict=False)):
            for name, value in given.items():
                if (label := f"{name} of group {at}") in changed:
                    old = before[label] if name == "lr" and self.plateau else None
                    group[name] = value * group["lr"] / old if old else value

    def _replay(self, steps: int, changed: set[str]) -> None:
        """Run the new schedule from its start."""
        groups = self.optimizer.param_groups
        if len(groups) != len(self._groups):
            raise CheckpointError(
                f"The schedule has changed ({', '.join(sorted(changed))}), but the saved run added "
                "parameter groups that the new one does not cover. Resume with the schedule as it "
                "was, or build all groups in the optimizer's factory."
            )
        saved = [_options_of(each) for each in groups]
        for group, given in zip(groups, self._groups, strict=True):
            group.update(given)
        try:
            for _ in range(steps if self.interval else 0):
                self.advance()
        except ValueError as error:
            raise CheckpointError(
                f"The new schedule does not reach the checkpoint, after {steps} of its steps "
                f"({describe_error(error)}). Make it longer."
            ) from error
        # What neither the script nor the schedule sets is the optimizer's own, such as a count.
        for at, (group, given) in enumerate(zip(groups, self._groups, strict=True)):
            for name in (given.keys() & saved[at].keys()) - {"lr", "initial_lr"}:
                if group[name] is given[name] and f"{name} of group {at}" not in changed:
                    group[name] = saved[at][name]

    def _state(self) -> dict[str, Any] | None:
        return self.scheduler.state_dict() if self.scheduler else None

    def _load(self, scheduler: LRScheduler, state: dict[str, Any], changed: set[str]) -> None:
        """Only a plateau's options can have changed. It cannot be run again without its metric."""
        given = scheduler.state_dict()
        kept = {name: given[name] for name in given if f"the scheduler's {name}" in changed}
        if "mode" in kept:
            kept["mode_worse"] = given["mode_worse"]
        scheduler.load_state_dict(state | kept)
        if self.plateau and ("mode" in kept or "the schedule" in changed):
            self.plateau.forget_scores()


def _keys(state: Mapping[str, Any] | None) -> set[str] | None:
    """Those that tell one class of scheduler from another, in any release of torch."""
    return None if state is None else {name for name in state if not name.startswith("_")}


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in group.items() if name not in ("params", "param_names")}


def _named(groups: list[dict[str, Any]], state: Mapping[str, Any] | None) -> dict[str, Any]:
    found: dict[str, object] = {}
    for at, group in enumerate(groups):
        for name, value in group.items():
            if name == "lr" and value is not None:
                found[f"lr of group {at}"] = float(group.get("initial_lr", value))
            elif name != "initial_lr":
                found[f"{name} of group {at}"] = _plain(value)
    return found | dict(_scheduler_options(state or {}, "the scheduler"))


def _scheduler_options(state: Mapping[str, Any], owner: str) -> Iterator[tuple[str, object]]:
    for name, value in state.items():
        if name == "_schedulers" and isinstance(value, list):  # SequentialLR, ChainedScheduler
            for at, inner in enumerate(value):
                yield from _scheduler_options(inner, f"{owner}'s part {at}")
        elif name.lstrip("_") == "milestones" and isinstance(value, Collection):
            steps = value.elements() if isinstance(value, collections.Counter) else value
            yield f"{owner}'s milestones", _plain(tuple(steps))
        elif name not in _PROGRESS:
            yield f"{owner}'s {name}", _plain(value)


def _plain(value: object) -> object:
    is_numbers = isinstance(value, tuple) and all(type(each) in (int, float) for each in value)
    is_plain = is_numbers or value is None or type(value) in (bool, int, float, str)
    return value if is_plain else digest(value)


def _function_values(scheduler: object) -> Iterator[float]:
    """A state does not hold the functions of ``LambdaLR``, so their values stand for them."""
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _function_values(inner)
    for function in getattr(scheduler, "lr_lambdas", ()):
        with contextlib.suppress(Exception):  # It need not be defined past the end of the fit.
            yield from (round(float(function(step)), 12) for step in _PROBED_STEPS)
