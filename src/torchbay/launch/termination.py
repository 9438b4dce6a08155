"""Putting off SIGTERM until there is a good moment to stop."""

import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from typing_extensions import Self


class Terminated(SystemExit):
    """Ends the process with the status that SIGTERM gives, after clean-ups have run."""

    def __init__(self, *, was_deferred: bool = False) -> None:
        super().__init__(128 + signal.SIGTERM)
        #: Whether it waited for a good moment, at which the other ranks stop too.
        self.was_deferred = was_deferred


def raise_terminated(number: int, frame: FrameType | None) -> NoReturn:
    raise Terminated


class DeferredTermination:
    """Inside, SIGTERM only sets `is_requested`. It takes effect on exit."""

    def __init__(self) -> None:
        self.is_requested = False
        self._previous: Callable[[int, FrameType | None], object] | int | None = None

    def __enter__(self) -> Self:
        can_handle = threading.current_thread() is threading.main_thread()
        if can_handle and signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
            self._previous = signal.signal(signal.SIGTERM, self._note)
            multiprocessing.util.register_after_fork(self, _shield)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
        if self.is_requested and error is None:
            if callable(self._previous):
                with contextlib.suppress(Terminated):  # A worker's own handler raises it too.
                    self._previous(signal.SIGTERM, None)
            raise Terminated(was_deferred=True)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.is_requested = True


@contextlib.contextmanager
def forking_loader_workers() -> Iterator[None]:
    """Keep Linux's default from before Python 3.14, unless a start method is in use already.

    A fork server dies of SIGTERM, imports the script again, and lacks the classes that were sent.
    """
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True):
        yield
        return
    multiprocessing.set_start_method("fork")
    try:
        yield
    finally:
        multiprocessing.set_start_method(None, force=True)


def _shield(termination: DeferredTermination) -> None:
    """In a fork of multiprocessing's, while SIGTERM is deferred: obey only the parent's.

    A scheduler signals a job's loader workers too, and the step that is being finished needs them.
    """
    if (
        sys.platform == "linux"
        and getattr(signal.getsignal(signal.SIGTERM), "__self__", None) is termination
    ):
        # Blocked and not handled, because a loader worker installs a handler of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def obey_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid not in (os.getppid(), os.getpid()):
                pass
            os._exit(0)  # As a loader worker does. torch raises in its parent for any other status.

        threading.Thread(target=obey_parent, daemon=True).start()
