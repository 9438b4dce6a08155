"""`KeepCheckpoints`."""

import itertools
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from torchbay.checkpoint import storage
from torchbay.core.messages import describe_error
from torchbay.core.options import whole_number
from torchbay.errors import CheckpointError, MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import (
    checked_name,
    goal_of,
    has_same_goal,
    is_due_in_mid_epoch,
    monitored_value,
    sign_of,
)
from torchbay.trainer.paths import checked_path, require_writable

_FILE_NAME = re.compile(r"step-\d+(-v\d+)?\.pt")


@attrs.frozen
class _Kept:
    #: Checked, because it is read from a file and names what may be deleted.
    name: str = attrs.field(validator=attrs.validators.matches_re(_FILE_NAME))
    step: int = attrs.field(converter=int)
    score: float = attrs.field(converter=float)


class KeepCheckpoints:
    """Keep the `best` checkpoints by `monitor`, and the `last` few, as ``folder/step-N.pt``.

    The metric is checked after each validation, or after each epoch if it is a ``train/…`` metric.
    NaN is never the best value. Only checkpoints that this fit wrote, before or after a resume, are
    ever deleted.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        monitor: str = "val/loss",
        mode: Literal["min", "max"] = "min",
        best: int = 1,
        last: int = 0,
    ) -> None:
        self._folder = checked_path("folder", folder)
        self._monitor, self._sign = checked_name(monitor), sign_of(mode)
        self._goal = goal_of(monitor, self._sign)
        self._best, self._last = whole_number("best", best, 0), whole_number("last", last, 0)
        if not self._best and not self._last:
            raise MisconfigurationException(
                "best=0 and last=0 would keep no checkpoint. Set one of them to 1 or more."
            )
        #: Names this fit's index, across resumes.
        self._run = ""
        self._kept: list[_Kept] = []
        #: The step of the latest validation in mid-epoch, which the epoch's end may repeat.
        self._checked_at = -1

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the best value so far, or ``None`` if there is none."""
        ranked = self._ranked(self._kept) if self._best else []
        return self._folder / ranked[0].name if ranked else None

    def on_fit_start(self, event: Event) -> None:
        worker, self._checked_at = event.worker, -1
        if event.step == 0 or not self._run:
            self._run = worker.broadcast(uuid.uuid4().hex[:8])
        if worker.is_main:
            require_writable("folder", self._folder)
        # Not from the checkpoint: files may have been written and deleted since that was saved.
        self._kept = worker.broadcast(self._read_index() if worker.is_main else [])

    def on_validation_end(self, event: Event) -> None:
        if is_due_in_mid_epoch(self._monitor, event.metrics):
            self._checked_at = event.step
            self._check(event)

    def on_epoch_end(self, event: Event) -> None:
        if event.step != self._checked_at:
            self._check(event)

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        kept = [attrs.asdict(each) for each in self._kept]
        return {"run": self._run, "kept": kept, "goal": self._goal}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not has_same_goal("KeepCheckpoints", state["goal"], self._goal):
            state = {"run": "", "kept": []}  # The earlier files stay.
        self._run, self._kept = state["run"], [_Kept(**each) for each in state["kept"]]

    def _check(self, event: Event) -> None:
        worker, before = event.worker, self._kept
        metrics = event.metrics
        score = (
            monitored_value("KeepCheckpoints", self._monitor, metrics) if self._best else math.nan
        )
        if any(each.step == event.step and repr(each.score) == repr(score) for each in before):
            return  # A resumed fit has repeated a step that is already kept.
        new = _Kept(worker.broadcast(self._free_name(event.step)), event.step, score)
        candidates = [*before, new]
        wanted = [*self._ranked(candidates)[: self._best], *candidates[::-1][: self._last]]
        if not any(each is new for each in wanted):
            return
        event.save_checkpoint(self._folder / new.name)
        self._kept = [each for each in candidates if any(each is other for other in wanted)]
        if worker.is_main:
            with storage.replacing(self._index) as file:
                file.write(json.dumps(self.state_dict()["kept"], indent=1).encode())
            for name in {each.name for each in before} - {each.name for each in self._kept}:
                storage.remove(self._folder / name)

    def _ranked(self, kept: list[_Kept]) -> list[_Kept]:
        scored = (each for each in kept if not math.isnan(each.score))
        return sorted(scored, key=lambda each: self._sign * each.score)

    def _free_name(self, step: int) -> str:
        versions = itertools.chain([""], (f"-v{number}" for number in itertools.count(2)))
        names = (f"step-{step}{version}.pt" for version in versions)
        return next(name for name in names if not os.path.lexists(self._folder / name))

    @property
    def _index(self) -> Path:
        return self._folder / f".kept-{self._run}.json"

    def _read_index(self) -> list[_Kept]:
        try:
            kept = [_Kept(**each) for each in json.loads(self._index.read_bytes())]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f"{self._index} is not the list that KeepCheckpoints wrote "
                f"({describe_error(error)}). Remove it to start a new list."
            ) from error
        return [each for each in kept if storage.exists(self._folder / each.name)]
