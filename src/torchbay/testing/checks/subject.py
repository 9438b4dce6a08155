"""The backend under test, as a check sees it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import attrs
import torch

from torchbay.accelerators.device_modules import synchronize
from torchbay.core.registry import Registry
from torchbay.engine.engine import Engine
from torchbay.engine.plan import torch_devices
from torchbay.engine.precision import DTYPES, FULL, require_autocast
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator, Devices
from torchbay.selection.backend import Backend
from torchbay.selection.placement import Placement
from torchbay.strategies.choice import supported_strategies
from torchbay.testing.checks.outcomes import Fault, FaultsError, Observations
from torchbay.testing.checks.tracker import Tracker, TrackingMode
from torchbay.testing.comparison import ComparingMode, Comparison
from torchbay.testing.comparison.dispatch import Operator, is_on, tensor_class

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
    #: Whether to try only plain samples, in float32.
    is_quick: bool = False
    seen: Observations = attrs.Factory(Observations)
    _routes: dict[Operator, bool | None] = attrs.Factory(dict)

    def device_type(self) -> str:
        return devices_of(self.backend(), 1)[0].type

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
        return [DTYPES[name] for name in self.precisions()]

    def precisions(self) -> list[str]:
        return [FULL] if self.is_quick else [each for each in DTYPES if not self.why_not(each)]

    def second_device(self, worker: Worker) -> torch.device | None:
        """Another device that this process can use while the first is the current one."""
        backend = self.backend()
        if self.is_quick or worker.device.type == "cpu" or backend.auto_count() < 2:
            return None
        # Some hardware gives a process only one.
        with contextlib.suppress(MisconfigurationException, RuntimeError):
            device = devices_of(backend, [1])[0]
            there = torch.ones(1).to(device)
            if is_on(there, device) and not is_on(there, worker.device) and there.cpu() == 1:
                return device
        return None

    @staticmethod
    def waiter(backend: Backend) -> Callable[[torch.device], None]:
        """What waits for a device's queue, within a run of that instance."""

        def read_back(device: torch.device) -> None:
            synchronize(device)
            torch.ones(1).to(device).cpu()

        return backend.hooks.synchronize or read_back

    def run(
        self,
        job: Callable[[Worker], R],
        precision: str = FULL,
        *,
        is_tracked: bool = True,
        backend: Backend | None = None,
    ) -> R:
        """Run `job` on one device."""

        def tracked(worker: Worker) -> R:
            self.seen.device_type = worker.device.type
            # Inside a dispatch mode, a device that works through a function mode cannot answer.
            with contextlib.suppress(RuntimeError):
                tensor_class(worker.device)
            with self.tracking() if is_tracked else contextlib.nullcontext():
                return job(worker)

        accelerator = (backend or self.backend()).accelerator
        engine = Engine(accelerator=accelerator, devices=1, precision=precision)
        return engine.spawn(tracked)[0]

    def tracking(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a crash, a hang or a missing kernel is traced to its operator."""
        is_host = self.device_type() == "cpu"
        return contextlib.nullcontext() if is_host else TrackingMode(self.tracker)

    def comparing(self) -> ComparingMode:
        return ComparingMode(self.tolerance, self.tracker.operator, self._routes)

    def compare(self, job: Callable[[Worker], object], precision: str = FULL) -> Comparison:
        """Run `job` under the comparison, and raise `FaultsError` for what that finds."""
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
            raise FaultsError(faults)
        return mode.comparison

    def faults_in(self, comparison: Comparison, reproduction: str = "") -> list[Fault]:
        """Its mismatches. This also counts it as covered."""
        self.seen.operators |= comparison.compared.keys()
        self.seen.calls += comparison.compared.total()
        self.seen.roundings |= set(comparison.rounded.values())
        self.seen.fallbacks |= dict.fromkeys(comparison.native, False)
        self.seen.fallbacks |= dict.fromkeys(comparison.fallbacks, True)
        return [Fault.of_mismatch(each, reproduction) for each in comparison.mismatches]


def devices_of(backend: Backend, request: Devices) -> list[torch.device]:
    return torch_devices(Placement(backend.name, backend.accelerator, backend.devices(request)))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """On samples this small, the CPU's threads spend most of their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_working(device: torch.device, wait: Callable[[torch.device], None]) -> bool:
    """On some devices, such as CUDA's, a kernel's fault makes every later call fail."""
    try:
        there = torch.ones(2).to(device)
        with contextlib.suppress(NotImplementedError):
            there = there.neg()
        there.cpu()
        wait(device)
    except Exception:  # noqa: BLE001 - any error is the answer
        return False
    return True
