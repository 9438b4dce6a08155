"""Making every rank fail when one does, and noticing ranks that name different checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torchbay.core.messages import warn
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


def warn_of_other_targets(path: Path, ranks: Collectives) -> None:
    # Only the last part, as machines may mount one folder in different places.
    first = ranks.broadcast(path)
    if first.name != path.name:
        warn(
            f"Rank {ranks.rank} asked to save {path}, but the ranks write one checkpoint together, "
            f"at rank 0's path {first}. To write a file for each rank, use torch.save."
        )


def require_same_source(path: Path, identity: str, ranks: Collectives) -> None:
    """A machine's own disk may hold a stale copy, or another job may just have saved."""
    (first_path, first), *others = ranks.all_gather((path, identity))
    for rank, (their_path, theirs) in enumerate(others, 1):
        if theirs != first and their_path == first_path:
            raise CheckpointError(
                f"Ranks 0 and {rank} found different checkpoints at {first_path}, so nothing was "
                "loaded. Give every machine the same copy. If another job was saving it at that "
                "moment, load it again."
            )
    if identity != first:
        warn(
            f"Rank {ranks.rank} loads {path}, which is not the checkpoint that rank 0 loads from "
            f"{first_path}. A prepared model would differ between the ranks, or mix their shards. "
            "Pass the same path on every rank."
        )
