"""Putting off SIGTERM until there is a good moment to stop."""

import os
import signal
import sys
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


def _shield_fork() -> None:
    """While SIGTERM is deferred, let a forked process obey only its parent's.

    A scheduler signals a job's loader workers too, and the step that is being finished needs them.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(getattr(handler, "__self__", None), DeferredTermination):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            # Blocked and not handled, because a loader worker installs a handler of its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_parent, daemon=True).start()


def _obey_parent() -> None:
    if sys.platform == "linux":
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid not in (os.getppid(), os.getpid()):
            pass
        os._exit(0)  # As a loader worker does. torch raises in its parent for any other status.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_fork)
