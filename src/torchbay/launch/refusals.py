"""Refusing a run that the other ranks could not repeat as the script set it up."""

from torchbay.errors import MisconfigurationException


class NotSentError(MisconfigurationException):
    """It reaches the caller as itself, and not as a `WorkerError`, even if a worker raised it."""

    #: The object that did not pickle, if that is the reason.
    culprit: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return NotSentError, self.args


def not_sent(problem: str, remedy: str) -> NotSentError:
    return NotSentError(
        f"{problem}. {remedy}, or run the whole script on each rank, with `torchbay run NAME "
        "--devices N script.py` or torchrun."
    )
