"""Running rank 0 in the calling process, while a thread watches the other ranks."""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchbay.distributed.groups import abort_groups
from torchbay.launch.child import Child
from torchbay.launch.config import LaunchConfig
from torchbay.launch.failures import Failure
from torchbay.launch.processes import SETTLE_SECONDS, Pool
from torchbay.launch.tasks import Task
from torchbay.launch.termination import Terminated, raise_terminated

#: The name of the ranks' store, in the pool's folder.
STORE = "store"

# After a failure: how long rank 0 may go on handling an error, and how long a device may block.
_PATIENCE_SECONDS = 3.0
_LAST_RESORT_SECONDS = 30.0

#: Undo `_hearing_signals` in a fork, whose signals are not the run's.
_after_fork: list[Callable[[], object]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [undo() for undo in _after_fork])


class _PeerFailed(BaseException):
    """Ends rank 0's work. The user's ``except Exception`` must not catch it."""


class RankZero:
    """Runs a task as rank 0 beside workers that are ready. Without a task, it only watches them."""

    def __init__(self, pool: Pool, config: LaunchConfig, task: Task | None) -> None:
        self._pool, self._config, self._task = pool, config, task
        self._results: list[object] = []
        self._failure: Failure | None = None
        #: The first failure, and the ranks that were busy or had returned before they were ended.
        self._verdict: tuple[Failure, list[int], list[int]] | None = None
        self._is_over = threading.Event()
        self._may_interrupt = False
        self._handled_before = sys.exc_info()[1]
        self._signals: set[int] = set()
        self._terminated_at = self._failed_at = math.inf
        self._crash: BaseException | None = None
        self._wakeups, self._wakeup_writer = socket.socketpair()

    def run(self) -> list[object]:
        """The task's result, if there is a task, once the workers have returned too."""
        watcher = threading.Thread(target=self._watch, name="torchbay-watcher", daemon=True)
        with self._wakeups, self._wakeup_writer, self._hearing_signals():
            watcher.start()
            try:
                try:
                    if self._task:
                        self._may_interrupt = True
                        self._results.append(self._task(Child(0, self._pool.folder, self._report)))
                    while not self._task and self._pool.busy and self._failed_at == math.inf:
                        time.sleep(0.05)
                finally:
                    self._may_interrupt = False
            except BaseException as error:  # noqa: BLE001 - raised below, once the rest have ended
                self._report(error)
            finally:
                self._is_over.set()
                self._wait_for(watcher)
        self._raise_any_error()
        return self._results

    def _wait_for(self, watcher: threading.Thread) -> None:
        """The thread hears Ctrl-C too, and has the pool until it has ended the workers."""
        with contextlib.suppress(KeyboardInterrupt):
            self._pool.disconnect()
        while watcher.is_alive():
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(0.005)

    def _report(self, error: BaseException) -> None:
        self._may_interrupt = False
        self._failure = self._failure or Failure.of(0, error)

    def _raise_any_error(self) -> None:
        own, verdict = self._failure, self._verdict
        if self._crash:
            raise self._crash
        if own and isinstance(own.cause, KeyboardInterrupt):
            raise own.cause
        if signal.SIGINT in self._signals:
            raise KeyboardInterrupt
        # A rank that ends on SIGTERM makes its peers raise, which is no failure.
        if signal.SIGTERM in self._signals and (not verdict or verdict[0].is_termination):
            raise Terminated(was_deferred=True)
        if verdict:
            first, busy, returned = verdict
            # Where all ranks raise alike, the caller gets its own exception and not a copy.
            is_alike = own and own.cause and type(own.cause) is type(first.cause)
            if own and is_alike and not isinstance(own.cause, RuntimeError):
                first = own
            raise first.as_error(busy, returned)

    @contextlib.contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        """Python's handlers wait while rank 0 is in a collective, so the thread must hear first."""
        for each in (self._wakeups, self._wakeup_writer):
            each.setblocking(False)
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with contextlib.ExitStack() as undo:
            # SIGURG is ignored by default, so one that comes late does no harm.
            before = signal.signal(signal.SIGURG, self._interrupt) or signal.SIG_DFL
            undo.callback(signal.signal, signal.SIGURG, before)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if on_sigterm not in (None, signal.SIG_IGN):
                undo.callback(self._pass_sigterm_on, on_sigterm)
                undo.callback(signal.signal, signal.SIGTERM, on_sigterm)
                signal.signal(signal.SIGTERM, self._terminate)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._wakeup_writer.fileno()))
            _after_fork.append(lambda: signal.set_wakeup_fd(-1))
            undo.callback(_after_fork.clear)
            yield

    def _terminate(self, number: int, frame: object) -> None:
        if self._may_interrupt:
            raise_terminated(number, None)

    def _pass_sigterm_on(self, handler: object) -> None:
        self._hear_signals()
        if signal.SIGTERM in self._signals and callable(handler):
            handler(signal.SIGTERM, None)

    def _interrupt(self, number: int, frame: object) -> None:
        waited = time.monotonic() - self._failed_at
        is_cleaning_up = sys.exc_info()[1] is not self._handled_before
        if self._may_interrupt and waited >= (_PATIENCE_SECONDS if is_cleaning_up else 0):
            self._may_interrupt = False
            raise _PeerFailed

    # The rest runs in the watching thread.

    def _watch(self) -> None:
        pool = self._pool
        try:
            pool.poll_until(lambda: self._must_end() or (self._is_over.is_set() and not pool.busy))
            if self._first_failure():
                pool.poll_until(lambda: not self._busy(), SETTLE_SECONDS)
            if first := self._first_failure():
                self._verdict = first, self._busy(), [0] * len(self._results) + pool.returned
            elif not self._must_end():
                return
        except BaseException as error:  # noqa: BLE001 - such as a handler's, for the caller
            self._crash = error
        self._failed_at = time.monotonic()
        ending = threading.Thread(target=pool.end, daemon=True)
        ending.start()
        self._stop_rank_0()
        ending.join()

    def _first_failure(self) -> Failure | None:
        found = [*self._pool.failures, *filter(None, [self._failure])]
        return min(found, key=lambda failure: failure.time, default=None)

    def _busy(self) -> list[int]:
        return [0] * bool(self._task and not self._failure and not self._results) + self._pool.busy

    def _must_end(self) -> bool:
        self._hear_signals()
        first = self._first_failure()
        is_late = time.monotonic() - self._terminated_at > self._config.grace_seconds
        if is_late and not first:
            self._failure = Failure.of(0, Terminated())
        if is_late or signal.SIGINT in self._signals:
            return True
        is_asked = signal.SIGTERM in self._signals
        return first is not None and not (first.was_deferred or (is_asked and first.is_termination))

    def _hear_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            heard = set(self._wakeups.recv(4096)) - self._signals
            if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                heard.discard(signal.SIGINT)  # The script's own handler decides what it means.
            self._signals |= heard
            if signal.SIGTERM in heard:
                self._terminated_at = time.monotonic()
                self._pool.signal(signal.SIGTERM)

    def _stop_rank_0(self) -> None:
        """gloo raises once the peers are gone. Python, the store and a device have to be told."""
        is_on_device = self._config.devices[0].type != "cpu"
        # A store waits for a key however long it takes, but raises if its file cannot be opened.
        (loop := Path(self._pool.folder, "loop")).symlink_to(STORE)
        loop.replace(loop.with_name(STORE))
        has_aborted = False
        while not self._is_over.wait(0.1):
            waited = time.monotonic() - self._failed_at
            if signal.getsignal(signal.SIGURG) == self._interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            if is_on_device and waited > _PATIENCE_SECONDS and not has_aborted:
                has_aborted = True
                threading.Thread(target=abort_groups, daemon=True).start()
            if is_on_device and waited > _LAST_RESORT_SECONDS:
                said = self._verdict[0].as_error([], []) if self._verdict else "Interrupted."
                print(f"{said}\nRank 0 is stuck on its device.", file=sys.stderr, flush=True)
                self._pool.close()
                os._exit(1)
