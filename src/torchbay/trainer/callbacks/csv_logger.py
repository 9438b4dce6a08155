"""`CSVLogger`."""

import contextlib
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from torchbay.checkpoint import migrations
from torchbay.checkpoint.storage import replacing
from torchbay.core.messages import short_repr, warn
from torchbay.errors import MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import BuiltIn, is_from_training
from torchbay.trainer.paths import checked_path

_Row: TypeAlias = Mapping[str, object]

_LARGEST_FILE = 2**28
#: Inside a cell, this shows a quote that has swallowed rows.
_ROW_START = re.compile(r"\n\d+,\d+,")
_REMEDY = "Give CSVLogger a new file, or one that it wrote earlier."


@attrs.frozen
class _Written:
    """The file as this fit last left it."""

    columns: Sequence[str]
    stamp: tuple[int, int] | None


class CSVLogger(BuiltIn):
    """Add a row to a CSV file after each epoch: its metrics, and rank 0's device stats.

    A validation in mid-epoch gets a row too. Rows that are already in the file are kept, but a
    resumed fit replaces the rows that it wrote after its checkpoint. A file that an edit has made
    unreadable is set aside, and a new one gets this fit's rows.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = checked_path("path", path)
        #: How many logged rows came before those of the current fit, and the last one's position.
        self._first_row: int | None = None
        self._before: list[tuple[int, int]] | None = None
        #: The epoch and the step that it started or resumed from.
        self._start = (0, 0)
        self._written: _Written | None = None
        #: This fit's rows, as JSON lines, and those that could not be written yet.
        self._rows = ""
        self._unwritten: list[_Row] = []

    def on_fit_start(self, event: Event) -> None:
        self._start, self._written = (event.epoch, event.step), None
        if event.worker.is_main:
            if event.step == 0:
                self._rows, self._unwritten = "", []
            # Before training, a file that is no log may be anybody's, and is refused.
            rows = self._read() if self._first_row is None or event.step == 0 else self._read_own()
            positions = list(filter(None, map(_position, rows)))
            if event.step == 0 or self._first_row is None:
                self._first_row, self._before = len(positions), positions[-1:]

    def on_validation_end(self, event: Event) -> None:
        if not any(map(is_from_training, event.metrics)):  # Else it is part of the epoch's row.
            self._log(event)

    def on_epoch_end(self, event: Event) -> None:
        self._log(event)

    def amend(self, event: Event) -> None:
        """Add metrics to the row that was just written. The Trainer calls this."""
        if self._unwritten:
            self._unwritten[-1] = {**self._unwritten[-1], **event.metrics}
        elif event.worker.is_main and self._written:
            *earlier, last = self._rows.splitlines(keepends=True)
            with contextlib.suppress(OSError):  # The next row reports it.
                rows = self._read_own()
                self._written = _Written(
                    self._rewrite([*rows[:-1], {**rows[-1], **event.metrics}]), _stamp(self._path)
                )
            self._rows = "".join(
                [*earlier, json.dumps({**json.loads(last), **event.metrics}), "\n"]
            )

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
        row = {"epoch": event.epoch, "step": event.step, **event.metrics, **stats}
        self._unwritten.append(row)
        try:
            self._write(self._unwritten)
        except OSError as error:  # A log must not cost the fit its checkpoint.
            warn(f"{self._path} cannot be written now ({error}). Its rows wait for the next one.")
        else:
            self._rows += "".join(json.dumps(each, default=str) + "\n" for each in self._unwritten)
            self._unwritten = []

    def _write(self, rows: Sequence[_Row]) -> None:
        written, names = self._written, {name for row in rows for name in row}
        if written and written.stamp == _stamp(self._path) and names <= set(written.columns):
            columns = written.columns
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, columns).writerows(rows)
        else:
            earlier = self._read_own()
            columns = self._rewrite(
                [*(earlier if written else self._kept(earlier, rows[0])), *rows]
            )
        self._written = _Written(columns, _stamp(self._path))

    def _read_own(self) -> list[_Row]:
        """The rows of a file that this fit has written to, or else this fit's, in a new file."""
        try:
            return self._read()
        except MisconfigurationException as error:
            problem = str(error).removesuffix(_REMEDY).strip()
        names = (f"{self._path.stem}-edited-{at}{self._path.suffix}" for at in itertools.count(1))
        aside = next(each for each in map(self._path.with_name, names) if not os.path.lexists(each))
        self._path.rename(aside)
        rows: list[_Row] = [json.loads(line) for line in self._rows.splitlines()]
        self._rewrite(rows)
        self._first_row, self._before = 0, []
        warn(f"{problem} It is now {aside.name}, and a new log has this fit's rows.")
        return rows

    def _rewrite(self, rows: Sequence[_Row]) -> list[str]:
        text, columns = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())
        return columns

    def _kept(self, rows: Sequence[_Row], new: _Row) -> list[_Row]:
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
        return list(rows)

    def _read(self) -> list[_Row]:
        try:
            if self._path.stat().st_size > _LARGEST_FILE:
                raise csv.Error(f"it has over {_LARGEST_FILE} bytes")
            with self._path.open(newline="", encoding="utf-8-sig") as file:
                lines = [cells for cells in csv.reader(file) if "".join(cells).strip()]
            if any(_ROW_START.search(cell) for cells in lines for cell in cells):
                raise csv.Error("a quote is not closed")
        except FileNotFoundError:
            return []
        except (OSError, UnicodeError, csv.Error) as error:
            raise MisconfigurationException(
                f"{self._path} cannot be read as a log in UTF-8 ({error}). {_REMEDY}"
            ) from error
        if not lines:
            return []
        columns = [name.strip() for name in lines[0]]
        if not {"epoch", "step"} <= set(columns):
            raise MisconfigurationException(
                f"{self._path} is not a log: its header is {short_repr(','.join(lines[0]))}, but "
                f"it must have the columns 'epoch' and 'step', separated by commas. {_REMEDY}"
            )
        return [self._row(columns, cells, at) for at, cells in enumerate(lines[1:], start=1)]

    def _row(self, columns: Sequence[str], cells: Sequence[str], number: int) -> _Row:
        """Refuse a row that would lose a cell when the file is rewritten."""
        if any(cells[len(columns) :]):
            raise MisconfigurationException(
                f"{self._path} is not a log: row {number} has more cells than the header has "
                f"columns. {_REMEDY}"
            )
        row = dict.fromkeys(columns, "")
        for name, cell in zip(columns, cells, strict=False):
            if cell and row[name]:
                raise MisconfigurationException(
                    f"{self._path} has two columns named {short_repr(name)}, and row {number} "
                    f"has a value in both. {_REMEDY}"
                )
            row[name] = cell or row[name]
        return row


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _position(row: _Row) -> tuple[int, int] | None:
    """The epoch and the step; ``None`` for a row that somebody has added, such as a note."""
    with contextlib.suppress(ValueError, OverflowError):  # pandas may have saved 12 as 12.0.
        return int(float(str(row["epoch"]))), int(float(str(row["step"]).replace(",", "")))
    return None


def _ends_epoch(row: _Row) -> bool:
    return bool(str(row.get("train/loss", "")).strip())
