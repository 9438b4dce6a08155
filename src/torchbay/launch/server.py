"""A process that runs one function after another, for work that may crash or hang."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from typing_extensions import Self

from torchbay.launch.processes import Pool

R = TypeVar("R")


class ChildProcess:
    """A new interpreter that is set up as a worker is, and dies with this one.

    It starts at the first call, imports `imports`, and keeps its state from call to call.
    """

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._pool = Pool({0: {}}, imports, is_server=True)
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def call(self, function: Callable[[], R], *, timeout: float) -> R:
        """Return what `function` returns there.

        If it raises or the process dies, this raises `WorkerError`, and if it takes too long,
        ``TimeoutError``. The process and its descendants are then gone.
        """
        if self._is_closed:
            raise ValueError("This ChildProcess is closed. Create a new one.")
        try:
            self._pool.send_call(lambda child: function())
            deadline = time.monotonic() + timeout
            if not self._pool.wait(lambda: time.monotonic() > deadline):
                raise TimeoutError(f"It did not return within {timeout:g} seconds.")
        except BaseException:
            self.close()
            raise
        result: R = self._pool.results()[0]
        return result

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._pool.close()
