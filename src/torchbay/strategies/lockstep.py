"""Noticing ranks that take different ways through their models."""

import functools

import torch
import torch.distributed as dist

from torchbay.distributed.groups import new_group
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import StrategyContext

# Above this, a message on the host for each block would cost more than the block's own.
_MOST_RANKS_TO_CHECK_EARLY = 32


class Lockstep:
    """A strategy's collectives pair up by their order alone, so the orders must agree."""

    def __init__(self, context: StrategyContext, problem: str) -> None:
        self._context, self._problem = context, problem
        self._digest = 0

    def note(self, *event: int) -> None:
        self._digest = hash((self._digest, event)) % 2**62

    def note_and_check_early(self, *event: int) -> None:
        """Check before a collective, which might otherwise fail with a less helpful error."""
        self.note(*event)
        if self._context.collectives.world_size <= _MOST_RANKS_TO_CHECK_EARLY:
            self.check()

    def check(self, *_: object) -> None:
        """Raise on every rank if their events differ."""
        self.merge([])

    def check_and_merge(self, flags: list[bool]) -> list[bool]:
        """As `merge`, where a rank that has gone astray may be in `check`."""
        self.check()
        return self.merge(flags)

    def merge(self, flags: list[bool]) -> list[bool]:
        """As `check`, and return which flags any rank has set. All must give equally many."""
        shared = torch.tensor([self._digest, -self._digest, *flags], device="cpu")
        if self._context.collectives.world_size > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX, self.host_group)
        highest, negated_lowest, *merged = shared.tolist()
        if highest != -negated_lowest:
            raise MisconfigurationException(self._problem)
        return [*map(bool, merged)]

    @functools.cached_property
    def host_group(self) -> "dist.ProcessGroup":
        return new_group(self._context.timeout, on_host=True)
