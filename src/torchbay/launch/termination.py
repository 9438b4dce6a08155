"""Putting off SIGTERM until there is a good moment to stop."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

from typing_extensions import Self


class Terminated(SystemExit):
    """Ends the process with the status that SIGTERM gives, after clean-ups have run."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class DeferredTermination:
    """Inside, SIGTERM only sets `is_requested`. It takes effect on exit."""

    def __init__(self) -> None:
        self.is_requested = False
        self._previous: Callable[[int, FrameType | None], object] | int | None = None

    def __enter__(self) -> Self:
        can_handle = threading.current_thread() is threading.main_thread()
        if can_handle and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
        if self.is_requested and error is None:
            if callable(self._previous):
                self._previous(signal.SIGTERM, None)
            raise Terminated

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.is_requested = True
