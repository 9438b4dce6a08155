"""Making every rank fail when one does."""

import contextlib
from collections.abc import Iterator

from torchbay.distributed.collectives import Collectives
from torchbay.errors import CheckpointError


@contextlib.contextmanager
def agreed(ranks: Collectives) -> Iterator[None]:
    """If the block raises `CheckpointError` on any rank, it does on all."""
    try:
        yield
    except CheckpointError as error:
        ranks.all_gather(str(error))
        raise
    for rank, problem in enumerate(ranks.all_gather("")):
        if problem:
            raise CheckpointError(f"On rank {rank}: {problem}")
