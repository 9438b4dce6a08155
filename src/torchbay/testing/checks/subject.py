"""The backend under test, as a check sees it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import torch

from torchbay.core.registry import Registry
from torchbay.engine.engine import Engine
from torchbay.engine.plan import torch_devices
from torchbay.engine.precision import DTYPES, FULL, require_autocast
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator
from torchbay.selection.backend import Backend
from torchbay.selection.placement import Placement
from torchbay.strategies.choice import supported_strategies
from torchbay.testing.checks.tracker import Tracker, TrackingMode
from torchbay.testing.comparison import ComparingMode, Comparison
from torchbay.testing.report import Coverage, Fault, OperatorError

R = TypeVar("R")


@attrs.frozen(kw_only=True)
class Subject:
    #: For a name or a Spec it gives a new instance, so that no run inherits another's state.
    backend: Callable[[], Backend]
    tolerance: float
    timeout: float
    #: Lasts from one check to the next, and across a crash.
    folder: Path
    tracker: Tracker
    #: Only in the caller's process.
    registry: Registry[Accelerator] | None = None
    coverage: Coverage = attrs.Factory(Coverage)

    def device_type(self) -> str:
        backend = self.backend()
        placement = Placement(backend.name, backend.accelerator, backend.devices(1))
        return torch_devices(placement)[0].type

    def strategies(self) -> list[str]:
        return list(supported_strategies(self.backend(), self.device_type()))

    def why_not(self, precision: str) -> str | None:
        """Why a run cannot have that precision, or ``None`` if it can."""
        if hook := self.backend().hooks.supported_precisions:
            is_claimed = precision == FULL or precision in hook()
            return None if is_claimed else f"the backend does not claim {precision}"
        try:
            require_autocast(self.device_type(), precision)
        except MisconfigurationException:
            return f"torch cannot autocast to {precision} on this device"
        return None

    def dtypes(self) -> list[torch.dtype]:
        """The types of the precisions that it claims."""
        return [dtype for name, dtype in DTYPES.items() if self.why_not(name) is None]

    def run(
        self, job: Callable[[Worker], R], precision: str = FULL, *, is_tracked: bool = True
    ) -> R:
        """Run `job` on one device."""

        def tracked(worker: Worker) -> R:
            self.coverage.device_type = worker.device.type
            with self.tracking() if is_tracked else contextlib.nullcontext():
                return job(worker)

        engine = Engine(accelerator=self.backend().accelerator, devices=1, precision=precision)
        return engine.spawn(tracked)[0]

    def tracking(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a crash, a hang or a missing kernel is traced to its operator."""
        is_host = self.device_type() == "cpu"
        return contextlib.nullcontext() if is_host else TrackingMode(self.tracker)

    def comparing(self) -> ComparingMode:
        return ComparingMode(self.tolerance, self.tracker.operator)

    def compare(self, job: Callable[[Worker], object], precision: str = FULL) -> Comparison:
        """Run `job` under the comparison, and raise `OperatorError` for what that finds."""
        mode = self.comparing()

        def compared(worker: Worker) -> None:
            with mode:
                job(worker)

        try:
            self.run(compared, precision, is_tracked=False)
        except Exception:
            if not mode.comparison.mismatches:  # Otherwise this follows from those.
                raise
        if faults := self.faults_in(mode.comparison):
            raise OperatorError(faults)
        return mode.comparison

    def faults_in(self, comparison: Comparison, reproduction: str = "") -> list[Fault]:
        """Its mismatches. This also counts it as covered."""
        self.coverage.operators |= comparison.compared.keys()
        self.coverage.calls += comparison.compared.total()
        self.coverage.roundings |= set(comparison.rounded.values())
        return [Fault(each.operator, each.detail, reproduction) for each in comparison.mismatches]
