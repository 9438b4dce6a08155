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

from torchbay.checkpoint import migrations, storage
from torchbay.checkpoint.checkpointer import peek
from torchbay.core.messages import describe_error
from torchbay.core.options import whole_number
from torchbay.errors import CheckpointError, MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import MetricWatcher, monitored_value
from torchbay.trainer.options import checked_path, require_writable

_FILE_NAME = re.compile(r"step-\d+(-v\d+)?\.pt")


@attrs.frozen(eq=False)
class _Kept:
    #: Checked, because it is read from a file and names what may be deleted.
    name: str = attrs.field(validator=attrs.validators.matches_re(_FILE_NAME))
    step: int = attrs.field(converter=int)
    score: float = attrs.field(converter=float)


class KeepCheckpoints(MetricWatcher):
    """Keep the `best` checkpoints by `monitor`, and the `last` few, as ``folder/step-N.pt``.

    The metric is checked after each validation, or after each epoch if it is a ``train/…`` metric.
    NaN is never the best value. Only checkpoints that this fit wrote, before or after a resume, are
    ever deleted. A hidden file in the folder lists them. A fit that resumes from a path without its
    own ``last.pt`` counts as a new one. If a name is taken, the file is ``step-N-v2.pt``.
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
        super().__init__(monitor, mode)
        self._best, self._last = whole_number("best", best, 0), whole_number("last", last, 0)
        if not self._best and not self._last:
            raise MisconfigurationException(
                "best=0 and last=0 would keep no checkpoint. Set one of them to 1 or more."
            )
        #: Names this fit's index, across resumes.
        self._run = ""
        #: The fits that this one has branched off from. Their files compete, and are never deleted.
        self._parents: list[str] = []
        self._is_fork = False
        self._kept: list[_Kept] = []

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the best value so far, or ``None`` if there is none."""
        return next((self._folder / each.name for each in self._best_of(self._kept)), None)

    def on_fit_start(self, event: Event) -> None:
        worker, self._checked_at = event.worker, -1
        if event.step == 0 or not self._run:
            self._run = worker.broadcast(uuid.uuid4().hex[:8])
        if worker.is_main:
            require_writable("folder", self._folder)
        # Not from the checkpoint: files may have been written and deleted since that was saved.
        self._kept = worker.broadcast(self._read_index() if worker.is_main else [])
        if self._is_fork:
            self._parents, self._is_fork = [*self._parents, self._run], False
            self._run = worker.broadcast(uuid.uuid4().hex[:8])
        if worker.is_main and (self._kept or self._index.exists()):
            with storage.replacing(self._index) as file:
                file.write("".join(map(_line, self._kept)).encode())
        self._remove_unwanted(event)  # The fit may have been killed before it could.

    def fork(self) -> None:
        """Leave the earlier files to their fit. The Trainer calls this before `on_fit_start`."""
        self._is_fork = bool(self._run)

    def forget_scores(self, event: Event) -> None:
        """Start afresh, and leave the files. The Trainer calls this for new validation data."""
        self._run, self._kept = event.worker.broadcast(uuid.uuid4().hex[:8]), []

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        kept = [attrs.asdict(each) for each in self._best_of(self._kept)[:1]]  # For `best_path`.
        return {"run": self._run, "parents": self._parents, "kept": kept, "goal": self._goal}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._can_compare(state["goal"]):
            state = {"run": "", "kept": []}  # The earlier files stay.
        self._parents = migrations.keeper_state(state)["parents"]
        self._run, self._kept = state["run"], [_Kept(**each) for each in state["kept"]]

    def _check(self, event: Event) -> None:
        worker, before, score = event.worker, self._kept, math.nan
        if self._best:
            score = monitored_value("KeepCheckpoints", self.monitor, event.metrics)
        if any(each.step == event.step and repr(each.score) == repr(score) for each in before):
            return  # A resumed fit has repeated a step that is already kept.
        new = _Kept(worker.broadcast(self._free_name(event.step)), event.step, score)
        if new not in self._wanted([*before, new]):
            return
        if worker.is_main:  # First, so that a kill cannot leave a file that nobody has listed.
            self._add_to_index(new)
        event.save_checkpoint(self._folder / new.name)
        self._kept = [*before, new]
        self._remove_unwanted(event)

    def _wanted(self, kept: list[_Kept]) -> set[_Kept]:
        return {*self._best_of(kept), *kept[::-1][: self._last]}

    def _remove_unwanted(self, event: Event) -> None:
        wanted = self._wanted(self._kept)
        names = [each.name for each in self._kept if each not in wanted]
        if names and event.worker.is_main:
            paths = (self._folder / name for name in names)
            # One that is being loaded stays listed, and goes next time.
            names = [p.name for p in paths if not _is_from(p, [self._run]) or storage.remove(p)]
        gone = set(event.worker.broadcast(names))
        self._kept = [each for each in self._kept if each.name not in gone]

    def _best_of(self, kept: list[_Kept]) -> list[_Kept]:
        scored = (each for each in kept if not math.isnan(each.score))
        return sorted(scored, key=lambda each: self._sign * each.score)[: self._best]

    def _free_name(self, step: int) -> str:
        versions = itertools.chain([""], (f"-v{number}" for number in itertools.count(2)))
        names = (f"step-{step}{version}.pt" for version in versions)
        return next(name for name in names if not os.path.lexists(self._folder / name))

    @property
    def _index(self) -> Path:
        return self._folder / f".kept-{self._run}.json"

    def _add_to_index(self, kept: _Kept) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._index.open("a", encoding="utf-8") as file:
                file.write(_line(kept))
        except OSError as error:
            raise CheckpointError(
                f"{self._index} cannot be written ({describe_error(error)}). Check the folder, its "
                "permissions and the free space."
            ) from error

    def _read_index(self) -> list[_Kept]:
        """The listed files that are still those of this fit, or of its parents."""
        try:
            *lines, _ = migrations.kept_index(self._index.read_text("utf-8")).split("\n")
            listed = {each.name: each for each in (_Kept(**json.loads(line)) for line in lines)}
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f"{self._index} is not the list that KeepCheckpoints wrote "
                f"({describe_error(error)}). Remove it to start a new list."
            ) from error
        runs = [*self._parents, self._run]
        return [each for each in listed.values() if _is_from(self._folder / each.name, runs)]


def _is_from(path: Path, runs: list[str]) -> bool:
    """Another fit, or the user, may have put something else under a name that is listed."""
    fit = peek(path, "trainer")
    states = fit.get("callbacks", {}).values() if isinstance(fit, Mapping) else ()
    return any(isinstance(each, Mapping) and each.get("run") in runs for each in states)


def _line(kept: _Kept) -> str:
    return json.dumps(attrs.asdict(kept)) + "\n"
