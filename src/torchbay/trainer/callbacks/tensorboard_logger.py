"""`TensorBoardLogger`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torchbay.core.messages import warn
from torchbay.core.options import whole_number
from torchbay.errors import MisconfigurationException
from torchbay.trainer.callbacks.events import Event
from torchbay.trainer.callbacks.monitor import BuiltIn, is_from_training
from torchbay.trainer.metrics import StepMetrics
from torchbay.trainer.options import checked_path, require_writable

if TYPE_CHECKING:
    from torch.utils.tensorboard.writer import SummaryWriter


class TensorBoardLogger(BuiltIn):
    """Write metrics for TensorBoard, against the optimizer step. It needs the extra `tensorboard`.

    Once in `every` steps, it writes that step's means over all ranks as ``train/…``. It writes
    ``val/…`` after each validation, and ``epoch/train/…`` and rank 0's ``device/…`` after each
    epoch. When a fit is resumed, TensorBoard hides what was logged after its checkpoint.
    """

    def __init__(self, folder: str | os.PathLike[str], *, every: int = 50) -> None:
        self._folder, self._every = checked_path("folder", folder), whole_number("every", every)
        if importlib.util.find_spec("tensorboard") is None:
            raise MisconfigurationException(
                "TensorBoardLogger needs the package tensorboard, which is not installed. Install "
                "it, or torchbay's 'tensorboard' extra."
            )
        self._writer: SummaryWriter | None = None
        self._validated: dict[str, float] = {}

    def on_fit_start(self, event: Event) -> None:
        if event.worker.is_main:
            from torch.utils.tensorboard.writer import SummaryWriter

            require_writable("folder", self._folder)
            purged = event.step + 1 if event.step else None
            self._writer = SummaryWriter(str(self._folder), purge_step=purged)

    def on_step_end(self, event: Event) -> None:
        if event.step % self._every == 0:
            own = event.metrics
            self._write(
                own.over_ranks(event.worker) if isinstance(own, StepMetrics) else own, event
            )

    def on_validation_end(self, event: Event) -> None:
        self._validated = {k: v for k, v in event.metrics.items() if not is_from_training(k)}
        self._write(self._validated, event)

    def on_epoch_end(self, event: Event) -> None:
        if self._writer is not None:
            new = {k: v for k, v in event.metrics.items() if k not in self._validated}
            means = {f"epoch/{k}" if is_from_training(k) else k: v for k, v in new.items()}
            stats = {f"device/{k}": v for k, v in event.worker.device_stats().items()}
            self._write(means | stats, event)

    def on_fit_end(self, event: Event) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with self._never_failing():
                writer.close()

    def _write(self, metrics: Mapping[str, float], event: Event) -> None:
        if self._writer is not None:
            with self._never_failing():
                for name, value in metrics.items():
                    self._writer.add_scalar(name, value, event.step)

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """A log must not cost the fit its checkpoint."""
        try:
            yield
        except OSError as error:
            self._writer = None
            warn(f"TensorBoardLogger stops, as {self._folder} cannot be written ({error}).")
