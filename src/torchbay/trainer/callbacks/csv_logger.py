"""`CSVLogger`."""

import contextlib
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torchbay.checkpoint import migrations
from torchbay.checkpoint.storage import replacing
from torchbay.core.messages import short_repr, warn
from torchbay.errors import MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import BuiltIn, is_from_training
from torchbay.trainer.options import checked_path

_Row: TypeAlias = Mapping[str, object]

_LARGEST_FILE = 2**28
#: Inside a cell, this shows a quote that has swallowed rows.
_ROW_START = re.compile(r"\n\d+,\d+,")


class CSVLogger(BuiltIn):
    """Add a row to a CSV file after each epoch: its metrics, and rank 0's device stats.

    A validation in mid-epoch gets a row too. Rows that are already in the file are kept, but a
    resumed fit replaces the rows that it wrote after its checkpoint. You may add notes and columns,
    or reorder the columns. If you sort the rows, or delete those of an earlier fit, none are
    replaced and there is a warning. A file that is no longer comma-separated UTF-8 under its
    header, or has over 256 MiB, is renamed to ``NAME-edited-1.csv``, and a new one gets this fit's
    rows.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = checked_path("path", path)
        #: How many logged rows came before those of the current fit, and the last one's position.
        self._first_row: int | None = None
        self._before: list[tuple[int, int]] | None = None
        #: The epoch and the step that it started or resumed from.
        self._start = (0, 0)
        #: The file as this fit last left it. It has no columns until the fit has written.
        self._columns: list[str] = []
        self._left: tuple[int, int] | None = None
        #: This fit's rows, as JSON lines, and those that could not be written yet.
        self._rows = ""
        self._unwritten: list[_Row] = []

    def on_fit_start(self, event: Event) -> None:
        self._start, self._columns = (event.epoch, event.step), []
        if event.worker.is_main and (event.step == 0 or self._first_row is None):
            try:
                positions = list(filter(None, map(_position, self._read())))
            except (OSError, UnicodeError, csv.Error) as error:  # It may be anybody's file.
                raise MisconfigurationException(
                    f"{self._path} is not a log in UTF-8: {error}. Give CSVLogger a new file, or "
                    "one that it wrote earlier."
                ) from error
            self._first_row, self._before = len(positions), positions[-1:]
            self._rows, self._unwritten = "", []

    def on_validation_end(self, event: Event) -> None:
        if not any(map(is_from_training, event.metrics)):  # Else it is part of the epoch's row.
            self._log(event)

    def on_epoch_end(self, event: Event) -> None:
        self._log(event)

    # Any, in both: this is what a checkpoint holds.
    def state_dict(self) -> dict[str, Any]:
        return {"first_row": self._first_row, "before": self._before, "rows": self._rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = migrations.log_state(state)
        self._first_row, self._before = state["first_row"], state["before"]
        self._rows = state["rows"]

    def _log(self, event: Event) -> None:
        if not event.worker.is_main:
            return
        # The prefixes also keep a spreadsheet from taking a name for a formula.
        stats = {f"device/{name}": value for name, value in event.worker.device_stats().items()}
        self._unwritten.append({"epoch": event.epoch, "step": event.step, **event.metrics, **stats})
        try:
            self._write(self._unwritten)
        except OSError as error:  # A log must not cost the fit its checkpoint.
            warn(f"{self._path} cannot be written now ({error}). Its rows wait for the next one.")
        else:
            self._rows += "".join(json.dumps(each, default=str) + "\n" for each in self._unwritten)
            self._unwritten = []

    def _write(self, new: Sequence[_Row]) -> None:
        if self._left == self._stamp() and all(row.keys() <= set(self._columns) for row in new):
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerows(new)
        else:
            earlier = self._read_or_set_aside()
            rows = [*(earlier if self._columns else self._kept(earlier, new[0])), *new]
            text, columns = io.StringIO(), list(dict.fromkeys(itertools.chain(*rows)))
            writer = csv.DictWriter(text, columns)
            writer.writeheader()
            writer.writerows(rows)
            with replacing(self._path) as whole:
                whole.write(text.getvalue().encode())
            self._columns = columns
        self._left = self._stamp()

    def _kept(self, rows: list[_Row], new: _Row) -> list[_Row]:
        """The rows without those that this fit logged and a resume has since rolled back."""
        (epoch, step), first = self._start, self._first_row or 0
        logged = [(row, position) for row in rows if (position := _position(row))]
        positions = [position for _, position in logged]

        def is_rolled_back(row: _Row, position: tuple[int, int]) -> bool:
            is_repeated = position == _position(new) and _ends_epoch(row) == _ends_epoch(new)
            return position[1] > step or (_ends_epoch(row) and position[0] >= epoch) or is_repeated

        pairs = itertools.pairwise(positions[first:])
        is_in_order = all(a[0] <= b[0] and a[1] <= b[1] for a, b in pairs)
        if is_in_order and self._before in (None, positions[max(first - 1, 0) : first]):
            dropped = {id(row) for row, position in logged[first:] if is_rolled_back(row, position)}
            return [row for row in rows if id(row) not in dropped]
        if any(itertools.starmap(is_rolled_back, logged)):
            warn(
                f"Since the checkpoint, rows of {self._path} have been moved or deleted, or "
                "another fit has added its own. All rows are kept, so the steps after "
                f"{step} may appear twice."
            )
        return rows

    def _read_or_set_aside(self) -> list[_Row]:
        try:
            return self._read()
        except (UnicodeError, csv.Error) as error:
            problem = f"{self._path} is no longer a log in UTF-8: {error}."
        names = (f"{self._path.stem}-edited-{at}{self._path.suffix}" for at in itertools.count(1))
        aside = next(each for each in map(self._path.with_name, names) if not os.path.lexists(each))
        self._path.rename(aside)
        self._first_row, self._before = 0, []
        warn(f"{problem} It is now {aside.name}, and a new log has this fit's rows.")
        return [json.loads(line) for line in self._rows.splitlines()]

    def _read(self) -> list[_Row]:
        if (stamp := self._stamp()) is None:
            return []
        if stamp[0] > _LARGEST_FILE:
            raise csv.Error(f"it has over {_LARGEST_FILE} bytes")
        with self._path.open(newline="", encoding="utf-8-sig") as file:
            lines = [cells for cells in csv.reader(file) if "".join(cells).strip()]
        columns = [name.strip() for name in lines[0]] if lines else []
        if lines and not {"epoch", "step"} <= set(columns):
            raise csv.Error(
                f"its header is {short_repr(','.join(lines[0]))}, but it must have the columns "
                "'epoch' and 'step', separated by commas"
            )
        rows: list[_Row] = []
        for at, cells in enumerate(lines[1:], start=1):
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
            if any(map(_ROW_START.search, cells)):
                raise csv.Error(f"a quote in row {at} is not closed")
            if len(row) < sum(map(bool, cells)):  # A rewrite would lose it.
                raise csv.Error(f"row {at} has a cell that no column of its own holds")
            rows.append(dict.fromkeys(columns, "") | row)
        return rows

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            return (status := self._path.stat()).st_size, status.st_mtime_ns
        return None


def _position(row: _Row) -> tuple[int, int] | None:
    """The epoch and the step; ``None`` for a row that somebody has added, such as a note."""
    with contextlib.suppress(ValueError, OverflowError):  # pandas may have saved 12 as 12.0.
        return int(float(str(row["epoch"]))), int(float(str(row["step"]).replace(",", "")))
    return None


def _ends_epoch(row: _Row) -> bool:
    return bool(str(row.get("train/loss", "")).strip())
