"""A worker's line to the caller while it runs. The processes that it forks share the line."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_HEADER = struct.Struct("!Q")
_CHUNK = 2**16


class WorkerEnd:
    def __init__(self, descriptor: int, lock_file: Path) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lock_file = os.open(lock_file, os.O_WRONLY | os.O_CREAT)
        self._new_thread_lock()
        os.register_at_fork(after_in_child=self._new_thread_lock)

    def tell(self, message: object) -> None:
        frame = _frame(message)
        with self._locked():
            self._socket.sendall(frame)

    def ask(self, message: object) -> object:
        frame = _frame(message)
        with self._locked(), self._socket.makefile("rb") as answers:
            self._socket.sendall(frame)
            (size,) = _HEADER.unpack(answers.read(_HEADER.size))
            return pickle.loads(answers.read(size))

    def _new_thread_lock(self) -> None:
        self._thread_lock = threading.RLock()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if sys.platform == "win32":
            raise NotImplementedError("Workers are not started on Windows.")
        with self._thread_lock:
            os.lockf(self._lock_file, os.F_LOCK, 0)  # A process that dies gives it up.
            try:
                yield
            finally:
                os.lockf(self._lock_file, os.F_ULOCK, 0)


class CallerEnd:
    """It never waits for a message, whose writer may have died halfway."""

    def __init__(self, own: socket.socket) -> None:
        self.socket = own
        self.is_open = True
        self._received = bytearray()
        own.setblocking(True)

    def messages(self) -> Iterator[object]:
        """Those that have arrived, up to an amount that keeps one worker from holding us."""
        for _ in range(16):
            try:
                chunk = self.socket.recv(_CHUNK, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            self._received += chunk
            if not chunk:
                self.is_open = False
                break
        while len(self._received) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            body = self._received[_HEADER.size : end]
            del self._received[:end]
            yield pickle.loads(body)

    def answer(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # It has died, which is reported elsewhere.
            self.socket.sendall(_frame(message))


def _frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return _HEADER.pack(len(body)) + body
