"""Making every rank fail when one does, and noticing where the ranks disagree."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.checkpoint.states import Stateful
from torchbay.core.messages import package_of, warn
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


def warn_of_other_targets(path: Path, ranks: Collectives) -> None:
    # Only the last part, as machines may mount one folder in different places.
    first = ranks.broadcast(path)
    if first.name != path.name:
        warn(
            f"Rank {ranks.rank} asked to save {path}, but the ranks write one checkpoint together, "
            f"at rank 0's path {first}. To write a file for each rank, use torch.save."
        )


def state_digests(
    contents: Mapping[str, object], states: Mapping[str, object]
) -> dict[str, str | None]:
    """Digests of the user's own objects. Models, optimizers and torchbay's own are not read."""
    digests = {}
    for key, each in contents.items():
        is_exempt = isinstance(each, nn.Module | Optimizer) or package_of(type(each)) == "torchbay"
        if not is_exempt and isinstance(each, Stateful):
            with contextlib.suppress(RecursionError):  # The save refuses such a state.
                digests[key] = digest(_comparable(states[key]))
    return digests


def _comparable(state: object) -> object:
    if isinstance(state, Tensor):
        # All ranks' parts of a sharded tensor are saved. `digest` takes no quantized one.
        return None if is_sharded(state) or state.is_quantized else state
    if isinstance(state, dict):  # Each rank may have met the same keys in another order.
        return [(key, _comparable(state[key])) for key in sorted(state, key=repr)]
    return list(map(_comparable, state)) if isinstance(state, list | tuple) else state


def warn_of_different_states(
    contents: Mapping[str, object], digests_by_rank: Sequence[Mapping[str, str | None]]
) -> None:
    """Only rank 0 calls this."""
    first, *others = digests_by_rank
    for key, own in first.items():
        if ranks := [rank for rank, theirs in enumerate(others, 1) if theirs.get(key) != own]:
            warn(
                f"The state of the {type(contents[key]).__name__} saved as {key!r} differs between "
                f"ranks 0 and {ranks[0]}. Only rank 0's is saved, and every rank will load it. To "
                "keep them all, save worker.all_gather(obj.state_dict()), and after loading pass "
                "item worker.rank of that list to obj.load_state_dict."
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
