"""Agreeing among the ranks that a fit is to stop."""

import time

from torchbay.engine.worker import Worker
from torchbay.launch.termination import DeferredTermination

_QUICK_SECONDS = 1.0
_MOST_STEPS_UNASKED = 16


class StopVote:
    """A callback's wish or a SIGTERM on any rank stops all ranks at the same step."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.termination = worker, DeferredTermination()
        self._is_requested = False
        self._gap, self._asked_at = 1, time.monotonic()
        #: The step at which to ask about SIGTERM. A message can take as long as a small step, so
        #: quick steps share one.
        self.next_step = 0

    def request(self) -> None:
        self._is_requested = True

    def passes(self, step: int) -> bool:
        """Every rank must call this at the same point."""
        wishes = [self._is_requested, self.termination.is_requested]
        if self._worker.world_size > 1:
            was_slow = time.monotonic() - self._asked_at > _QUICK_SECONDS
            by_rank = self._worker.all_gather((*wishes, was_slow))  # Quicker than a reduction.
            *wishes, was_slow = map(any, zip(*by_rank, strict=True))
            self._gap = 1 if was_slow else min(2 * self._gap, _MOST_STEPS_UNASKED)
            self._asked_at, self.next_step = time.monotonic(), step + self._gap
        self.termination.is_requested |= bool(wishes[1])
        return any(wishes)
