"""Making every rank fail when one does, and noticing where the ranks disagree."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from torchbay.checkpoint.states import on_host
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.digests import digest
from torchbay.distributed.dtensors import is_sharded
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


def require_same_target(path: Path, ranks: Collectives) -> None:
    # Only the last part, as machines may mount one folder in different places.
    first, *others = ranks.all_gather(path)
    for rank, theirs in enumerate(others, 1):
        if theirs.name != first.name:
            raise CheckpointError(
                f"Rank 0 asked to save {first} and rank {rank} {theirs}, but the ranks write one "
                "checkpoint together, so nothing was saved. Pass the same path on every rank, or "
                "use torch.save to write a file for each."
            )


def states_by_rank(states: Mapping[str, object], ranks: Collectives) -> dict[str, list[object]]:
    """Each rank's copy of those states that differ between the ranks."""
    if ranks.world_size == 1:
        return {}
    first, *others = ranks.all_gather({key: state_digest(each) for key, each in states.items()})
    differing = [key for key in first if any(theirs.get(key) != first[key] for theirs in others)]
    return {key: ranks.all_gather(on_host(states.get(key))) for key in differing}


def state_digest(state: object) -> str | None:
    try:
        return digest(_comparable(state))
    except RecursionError:  # The save refuses such a state.
        return None


def _comparable(state: object) -> object:
    if isinstance(state, Tensor):
        # All ranks' parts of a sharded tensor are saved. `digest` takes no quantized one.
        return None if is_sharded(state) or state.is_quantized else state
    if isinstance(state, dict):  # Each rank may have met the same keys in another order.
        return [(key, _comparable(state[key])) for key in sorted(state, key=repr)]
    return list(map(_comparable, state)) if isinstance(state, list | tuple) else state


def require_same_source(path: Path, identity: str, ranks: Collectives) -> None:
    """A machine's own disk may hold a stale copy, or another job may just have saved."""
    (first_path, first), *others = ranks.all_gather((path, identity))
    for rank, (their_path, theirs) in enumerate(others, 1):
        if theirs != first:
            where = first_path if their_path == first_path else f"{first_path} and {their_path}"
            raise CheckpointError(
                f"Ranks 0 and {rank} found different checkpoints at {where}, so nothing was "
                "loaded. Give every rank the same one. If another job was saving it at that "
                "moment, load it again."
            )
