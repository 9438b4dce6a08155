"""Gathering a few numbers before every step, such as the sizes of the ranks' batches.

A gloo message passes through two more threads on each rank, and where no core is spare it costs as
much as a small model's gradients. Ranks on one machine therefore use sockets of their own.
"""

import contextlib
import io
import pickle
import socket
import tempfile
from pathlib import Path
from typing import TypeVar

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import require_every_rank

C = TypeVar("C", float, list[int])

# Each rank has a connection to every other.
_MOST_RANKS = 16
# Every rank sends before it receives, so a message must fit a socket's buffer: 8 KiB on macOS.
_LONGEST_MESSAGE = 2048


class Counts:
    def __init__(self, ranks: Collectives, timeout: float, cleanups: contextlib.ExitStack) -> None:
        self._ranks, self._timeout = ranks, timeout
        self._sockets = cleanups.enter_context(contextlib.ExitStack())
        self._may_connect = 1 < ranks.world_size <= _MOST_RANKS and hasattr(socket, "AF_UNIX")
        self._outgoing: list[socket.socket] = []
        self._incoming: list[io.BufferedReader] = []

    def gather(self, own: C) -> list[C]:
        """Every rank's value, by rank."""
        require_every_rank()
        if self._may_connect:
            self._may_connect = False
            self._connect()
        if not self._incoming:
            return self._ranks.all_gather(own)
        message = pickle.dumps((self._ranks.rank, own))
        if is_long := len(message) > _LONGEST_MESSAGE:
            message = pickle.dumps((self._ranks.rank, None))
        gathered = [own] * self._ranks.world_size
        try:
            for each in self._outgoing:
                each.sendall(message)
            for rank, theirs in map(pickle.load, self._incoming):
                gathered[rank] = theirs
        except TimeoutError:
            raise TimeoutError(
                f"Timed out waiting {self._timeout * 1000:.0f}ms for the other ranks' batch sizes."
            ) from None
        except (EOFError, ConnectionError):
            raise ConnectionError("Another rank has left while this one reads a loader.") from None
        return self._ranks.all_gather(own) if is_long or None in gathered else gathered

    def _connect(self) -> None:
        """Connect all ranks or none. Other machines and other users cannot reach the folder."""
        ranks, listener = self._ranks, self._kept(socket.socket(socket.AF_UNIX))
        outgoing = [self._kept(socket.socket(socket.AF_UNIX)) for _ in range(1, ranks.world_size)]
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(OSError):  # The path may be too long for a socket.
                listener.bind(str(Path(folder, "counts")))
                listener.listen(ranks.world_size)
            paths = ranks.all_gather(listener.getsockname())
            del paths[ranks.rank]
            is_linked = all(paths) and not any(map(socket.socket.connect_ex, outgoing, paths))
            if not all(ranks.all_gather(is_linked)):
                return
        self._outgoing = outgoing
        for _ in outgoing:
            connection = self._kept(listener.accept()[0])
            self._incoming.append(self._sockets.enter_context(connection.makefile("rb")))

    def _kept(self, new: socket.socket) -> socket.socket:
        new.settimeout(self._timeout)
        self._sockets.callback(_hang_up, new)
        return new


def _hang_up(connection: socket.socket) -> None:
    """Closing alone would tell the peer nothing while a forked loader worker holds a copy."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
