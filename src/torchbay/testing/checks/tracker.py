"""What a check is doing, kept in a file so that it can be read after a crash or a hang."""

import contextlib
import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import torch

from torchbay.testing.checks.outcomes import Fault, FaultsError
from torchbay.testing.comparison.dispatch import DeviceMode, Operator
from torchbay.testing.report import Cell

_OPERATOR, _STEP, _REPRODUCTION, _UNUSUAL, _CELL = _SLOTS = range(5)
_SLOT_BYTES = 1024


class Tracker:
    """`fatal` holds the operators that have ended a process. They are not run again."""

    def __init__(self, folder: Path, fatal: Mapping[str, Fault]) -> None:
        self.fatal = fatal
        #: The last operator that the device did not have.
        self.missing: str | None = None
        with (folder / "activity").open("w+b") as file:
            file.truncate(len(_SLOTS) * _SLOT_BYTES)
            self._memory = mmap.mmap(file.fileno(), 0)

    @contextlib.contextmanager
    def operator(self, name: str) -> Iterator[None]:
        if name in self.fatal:
            raise FaultsError([self.fatal[name]])
        self._write(_OPERATOR, name)
        try:
            yield
        # Not `finally`: a hung child is interrupted, and the name has to outlast that.
        except Exception as error:
            self.missing = name if isinstance(error, NotImplementedError) else self.missing
            self._write(_OPERATOR, "")
            raise
        self._write(_OPERATOR, "")

    def step(
        self,
        description: str,
        reproduction: str = "",
        *,
        is_unusual: bool = False,
        cell: Sequence[str] = (),
    ) -> None:
        """`cell` is a sample's type and variant."""
        self._write(_CELL, " ".join(cell))
        self._write(_UNUSUAL, "yes" * is_unusual)
        self._write(_STEP, description)
        self._write(_REPRODUCTION, reproduction)

    def close(self) -> None:
        self._memory.close()

    def _write(self, slot: int, text: str) -> None:
        data = text.encode()[: _SLOT_BYTES - 1] + b"\0"
        self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(data)] = data


@attrs.frozen
class Crash:
    fault: Fault
    #: Whether the inputs may be of a kind that ordinary runs do not have, such as empty ones.
    is_unusual: bool
    cells: list[Cell]


def read_crash(folder: Path, cause: str, remedy: str) -> Crash:
    """`cause` is to follow "the process"."""
    path = folder / "activity"
    data = path.read_bytes() if path.exists() else b""
    operator, step, reproduction, unusual, cell = (
        data[slot * _SLOT_BYTES :].partition(b"\0")[0].decode(errors="replace") for slot in _SLOTS
    )
    where = (f" in {operator}" if operator else "") + (f", during {step}" if step else "")
    detail = f"the process {cause}{where}"
    fault = Fault(operator or None, detail, reproduction, "crash", remedy, is_fatal=True)
    dtype, _, variant = cell.partition(" ")
    return Crash(fault, bool(unusual), [Cell(dtype, variant, passed=False)] if cell else [])


class TrackingMode(DeviceMode):  # type: ignore[no-untyped-call]  # as for its base
    """Tells the tracker of each operator on a device, and changes nothing."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def on_device(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        with self._tracker.operator(str(operator)):
            return operator(*args, **kwargs)
