"""What decides a rank's batches, besides the loader."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from torchbay.data.rng import derived_seed
from torchbay.data.sharding import Peers


@attrs.frozen(kw_only=True)
class ShardConfig:
    peers: Peers
    #: Whether we split the data. ``None`` leaves that to a comparison among the ranks.
    shard: bool | None = None
    seed: int = 0
    accumulate: int = 1
    #: The devices that this rank feeds; as many batches are joined into one.
    devices: int = 1
    pinned: bool = False
    has_batch_weight: bool = False
    #: As in `LoaderHooks`. Any: batches pass through unchanged.
    prefetch: Callable[[Iterable[Any]], Iterable[Any]] = iter

    def epoch_seed(self, seed: int, epoch: int) -> int:
        """Ranks share it unless told otherwise: they may each take a part of one shuffled order."""
        is_own = self.shard is False and self.peers.rank > 0
        return derived_seed(seed, epoch, *(["rank", self.peers.rank] if is_own else []))
