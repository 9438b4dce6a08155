"""How a rank failed, and the one error that the caller gets for all of them."""

from __future__ import annotations

import contextlib
import re
import signal
import time
import traceback
from collections.abc import Sequence

import attrs

from torchbay.core.messages import describe_error
from torchbay.errors import TorchbayError, WorkerError
from torchbay.launch.refusals import NotSentError
from torchbay.launch.termination import Terminated

_GLOO_TIMEOUT = re.compile(r"Timed out waiting \d+ms for")
_RULE = "Every rank must make the same collective calls, in the same order."
_HINTS = {
    "SIGKILL": " The system may have run out of memory.",
    "SIGABRT": f" gloo and NCCL do that when the ranks' calls do not match. {_RULE}",
}


@attrs.frozen
class Failure:
    rank: int
    #: To follow "rank 1".
    account: str
    #: When it happened. A death counts as earliest, because it makes peers raise.
    time: float = 0.0
    #: Whether it only did what SIGTERM asked.
    is_termination: bool = False
    #: Whether it did so at a good moment, at which the other ranks stop by themselves.
    was_deferred: bool = False
    #: What it raised, if that could be brought into this process.
    cause: BaseException | None = None

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        if isinstance(error, Terminated):
            return cls(rank, "was ended by SIGTERM", time.time(), True, error.was_deferred)
        trace = "".join(traceback.format_exception(error))
        return cls(rank, f"raised {describe_error(error)}\n\n{trace}", time.time(), cause=error)

    @classmethod
    def of_death(cls, rank: int, status: int) -> Failure:
        if status >= 0:
            return cls(rank, f"exited with status {status} before it returned.")
        name = f"signal {-status}"
        with contextlib.suppress(ValueError):
            name = signal.Signals(-status).name
        return cls(rank, f"was killed by {name}.{_HINTS.get(name, '')}", 0.0, name == "SIGTERM")

    def as_error(self, busy: Sequence[int], returned: Sequence[int]) -> TorchbayError:
        """`busy` are the ranks that had neither failed nor returned by then."""
        if isinstance(self.cause, NotSentError):
            return self.cause
        account = self.account
        if _GLOO_TIMEOUT.search(account.partition("\n")[0]):
            absent = " and ".join(f"rank {each}" for each in busy[:8])
            why = f"which {absent} never reached" if busy else "while the others were in another"
            account = f"timed out in a collective call, {why}. {_RULE}\n\nIt {account}"
        if returned:
            account = f"{account.rstrip()}\n\nRanks that had returned by then: {list(returned)}"
        error = WorkerError(f"The worker of rank {self.rank} {account}".rstrip(), self.rank)
        error.__cause__ = self.cause
        return error
