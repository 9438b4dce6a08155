"""torchbay's exceptions. Each message gives the value, the rule and what to do."""


class TorchbayError(Exception):
    """The base of every error that torchbay raises."""


class MisconfigurationException(TorchbayError, ValueError):  # noqa: N818 - Lightning's name for it
    """A value cannot be used, such as a name that is taken or a device that does not exist."""


class UnknownNameError(TorchbayError, KeyError):
    """Nothing is registered under a name."""

    def __str__(self) -> str:
        # KeyError would print the message as a quoted repr.
        return Exception.__str__(self)


class ContractError(TorchbayError, TypeError):
    """A class, a factory or a result does not match the interface or signature that it must."""


class WorkerError(TorchbayError):
    """A rank of a run on several devices raised or died.

    The message has its traceback, or the signal. What it raised is the ``__cause__``.
    """

    #: The worker that failed first, or ``None`` if that is not known.
    rank: int | None

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class CheckpointError(TorchbayError):
    """A checkpoint cannot be written, read, or applied to the objects given."""
