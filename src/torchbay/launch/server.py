"""A process that runs one function after another, for work that may crash or hang."""

import time
from collections.abc import Callable
from typing import TypeVar

from torchbay.launch.processes import Pool

R = TypeVar("R")


class ChildProcess(Pool):
    """One worker, which starts at the first call and keeps its state from call to call."""

    def __init__(self) -> None:
        super().__init__({0: {}})

    def call(self, function: Callable[[], R], *, timeout: float) -> R:
        """Return what `function` returns there.

        If it raises or the process dies, this raises `WorkerError`, and if it takes too long,
        ``TimeoutError``. The process and its descendants are then gone.
        """
        try:
            self.send(lambda child: function())
            deadline = time.monotonic() + timeout
            self.wait(lambda: time.monotonic() > deadline)
            if not self.returned:
                raise TimeoutError(f"It did not return within {timeout:g} seconds.")
        except BaseException:
            self.close()
            raise
        result: R = self.results()[0]
        return result
