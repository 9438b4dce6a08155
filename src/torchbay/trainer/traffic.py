"""Noticing that the user's code has made a collective call."""

import torch.distributed as dist


def count_collectives() -> int | None:
    """How many this rank has made, in all of torch's groups; ``None`` if they do not say."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        # torch has no public way to ask. Its own debugging tools read these.
        groups = dist.distributed_c10d._world.pg_map  # noqa: SLF001
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]  # noqa: SLF001
    except (AttributeError, RuntimeError):
        return None
