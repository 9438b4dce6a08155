"""`CSVLogger`."""

import csv
import io
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from torchbay.checkpoint.storage import replacing
from torchbay.core.messages import short_repr
from torchbay.errors import MisconfigurationException
from torchbay.trainer.events import Event
from torchbay.trainer.monitor import is_from_training
from torchbay.trainer.paths import checked_path

_Row: TypeAlias = Mapping[str, object]

_REMEDY = "Give CSVLogger a new file, or one that it wrote."


@attrs.frozen
class _Written:
    """The file as this fit last left it."""

    columns: Sequence[str]
    size: int


class CSVLogger:
    """Add a row to a CSV file after each epoch: its metrics, and rank 0's device stats.

    A validation in mid-epoch gets a row too. Earlier rows are kept. A resumed fit replaces those
    that it wrote after its checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = checked_path("path", path)
        #: Where the rows of the current fit start.
        self._first_row: int | None = None
        #: The epoch and the step that it started or resumed from.
        self._start = (0, 0)
        self._written: _Written | None = None

    def on_fit_start(self, event: Event) -> None:
        self._start, self._written = (event.epoch, event.step), None
        if event.worker.is_main:
            rows = self._read()
            if event.step == 0 or self._first_row is None:
                self._first_row = len(rows)

    def on_validation_end(self, event: Event) -> None:
        if not any(map(is_from_training, event.metrics)):  # Else it is part of the epoch's row.
            self._log(event)

    def on_epoch_end(self, event: Event) -> None:
        self._log(event)

    def state_dict(self) -> dict[str, int | None]:
        return {"first_row": self._first_row}

    def load_state_dict(self, state: Mapping[str, int | None]) -> None:
        self._first_row = state["first_row"]

    def _log(self, event: Event) -> None:
        if not event.worker.is_main:
            return
        # The prefixes also keep a spreadsheet from taking a name for a formula.
        stats = {f"device/{name}": value for name, value in event.worker.device_stats().items()}
        row = {"epoch": event.epoch, "step": event.step, **event.metrics, **stats}
        written = self._written
        is_as_left = written and self._path.exists() and self._path.stat().st_size == written.size
        if written and is_as_left and row.keys() <= set(written.columns):
            columns = written.columns
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, columns).writerow(row)
        else:
            earlier = self._read()
            columns = self._rewrite([*(earlier if written else self._kept(earlier, row)), row])
        self._written = _Written(columns, self._path.stat().st_size)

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

        def is_rolled_back(row: _Row) -> bool:
            (row_epoch, row_step), ends_epoch = _place(row), _ends_epoch(row)
            is_repeated = _place(row) == _place(new) and ends_epoch == _ends_epoch(new)
            return row_step > step or (ends_epoch and row_epoch >= epoch) or is_repeated

        own = rows[first:]
        # Where the counts start again, another fit has used the file since. Nothing is removed.
        pairs = itertools.pairwise(map(_place, own))
        if any(after[0] < before[0] or after[1] < before[1] for before, after in pairs):
            return list(rows)
        return [*rows[:first], *itertools.filterfalse(is_rolled_back, own)]

    def _read(self) -> list[_Row]:
        try:
            with self._path.open(newline="", encoding="utf-8-sig") as file:
                reader = csv.DictReader(file)
                rows, columns = list(reader), reader.fieldnames
        except FileNotFoundError:
            return []
        except (OSError, UnicodeError, csv.Error) as error:
            raise MisconfigurationException(
                f"{self._path} cannot be read as a log in UTF-8 ({error}). {_REMEDY}"
            ) from error
        if columns is not None and list(columns[:2]) != ["epoch", "step"]:
            raise MisconfigurationException(
                f"{self._path} is not a log: its header is {short_repr(','.join(columns))}, and a "
                f"log's starts with 'epoch,step', separated by commas. {_REMEDY}"
            )
        for number, row in enumerate(rows, start=1):
            if any(key is None for key in row):
                raise MisconfigurationException(
                    f"{self._path} is not a log: row {number} has more cells than the header has "
                    f"columns. {_REMEDY}"
                )
        return [row for row in rows if any(row.values())]


def _place(row: _Row) -> tuple[int, int]:
    """The epoch and the step; -1 for one that somebody has edited into something else."""
    epoch, step = (str(row[name]).strip() for name in ("epoch", "step"))
    return int(epoch) if epoch.isdecimal() else -1, int(step) if step.isdecimal() else -1


def _ends_epoch(row: _Row) -> bool:
    return row.get("train/loss") not in (None, "")
