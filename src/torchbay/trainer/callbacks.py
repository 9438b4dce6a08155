"""The callbacks that ship with torchbay."""

import csv
import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from torchbay.checkpoint.file import replacing
from torchbay.core.messages import did_you_mean
from torchbay.core.options import positive_number, whole_number
from torchbay.errors import MisconfigurationException
from torchbay.trainer.events import Event


class EarlyStopping:
    """Stop when `monitor` has not improved by more than `min_delta` for `patience` epochs.

    The model keeps its last weights, not its best. NaN never counts as an improvement.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        *,
        patience: int = 3,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        if mode not in ("min", "max"):
            raise MisconfigurationException(f"mode={mode!r} is unknown. Pass 'min' or 'max'.")
        self._monitor, self._sign = monitor, 1 if mode == "min" else -1
        self._patience = whole_number("patience", patience)
        self._min_delta = 0.0 if min_delta == 0 else positive_number("min_delta", min_delta)
        self._best, self._waited = math.inf, 0

    def on_fit_start(self, event: Event) -> None:
        if event.step == 0:
            self._best, self._waited = math.inf, 0
        elif self._waited >= self._patience:
            event.request_stop()

    def on_epoch_end(self, event: Event) -> None:
        if self._monitor not in event.metrics:
            raise MisconfigurationException(
                f"EarlyStopping watches {self._monitor!r}, which this fit does not report."
                f"{did_you_mean(self._monitor, event.metrics)} Pass a validation loader, or "
                f"watch one of: {', '.join(event.metrics)}."
            )
        value = self._sign * event.metrics[self._monitor]
        if value < self._best - self._min_delta:
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        if self._waited >= self._patience:
            event.request_stop()

    def state_dict(self) -> dict[str, float]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._best, self._waited = state["best"], int(state["waited"])


class CSVLogger:
    """Add a row to a CSV file after each epoch: its metrics, and rank 0's device stats.

    Earlier rows are kept. A resumed fit replaces those that it wrote after its checkpoint.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        #: Where the rows of the current fit start.
        self._first_row: int | None = None

    def on_fit_start(self, event: Event) -> None:
        if event.worker.is_main:
            rows = self._read()
            if event.step == 0 or self._first_row is None:
                self._first_row = len(rows)

    def on_epoch_end(self, event: Event) -> None:
        if not event.worker.is_main:
            return
        # The prefixes also keep a spreadsheet from taking a name for a formula.
        stats = {f"device/{name}": value for name, value in event.worker.device_stats().items()}
        rows: list[Mapping[str, object]] = [*self._read()]
        # Only a repeat of this very epoch goes: it was logged, and then rolled back by a resume.
        is_own = len(rows) > (self._first_row or 0)
        if is_own and rows[-1]["epoch"] == str(event.epoch):
            rows.pop()
        rows.append({"epoch": event.epoch, "step": event.step, **event.metrics, **stats})
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())

    def state_dict(self) -> dict[str, int | None]:
        return {"first_row": self._first_row}

    def load_state_dict(self, state: Mapping[str, int | None]) -> None:
        self._first_row = state["first_row"]

    def _read(self) -> list[dict[str, str]]:
        remedy = "Give CSVLogger a new file, or one that it wrote."
        try:
            with self._path.open(newline="", encoding="utf-8-sig") as file:
                reader = csv.DictReader(file)
                rows, columns = list(reader), reader.fieldnames
        except FileNotFoundError:
            return []
        except (OSError, UnicodeError, csv.Error) as error:
            raise MisconfigurationException(
                f"{self._path} cannot be read as a log ({error}). {remedy}"
            ) from error
        has_spare_cells = any(key is None for row in rows for key in row)
        if has_spare_cells or (columns and list(columns[:2]) != ["epoch", "step"]):
            raise MisconfigurationException(
                f"{self._path} is not a log, whose columns start with epoch and step. {remedy}"
            )
        return rows
