"""Making sure that the data which torchbay splits is the same on every rank."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torchbay.core.messages import package_of
from torchbay.data.dataloaders import AnyDataLoader, index_sampler_name, length_of, load_apart
from torchbay.data.rng import IsolatedRng, host_state
from torchbay.data.samplers import (
    BATCHES_DRAWN_AT_ONCE,
    generators_of,
    tell_loader_epoch,
    with_inner_samplers,
)
from torchbay.data.sharding import Peers, Share
from torchbay.data.source import ShardConfig
from torchbay.distributed.collectives import CommonRefusal
from torchbay.distributed.digests import digest

B = TypeVar("B")

#: One is not enough: parts of a stream may start with the same header or padding.
BATCHES_COMPARED = 8
_BATCHES_BETWEEN_COMPARISONS = 64

_REMEDY = (
    "Pass shard=False if each rank has its own shard; each then has its own seed too, so split "
    "before you shuffle. Pass shard=True if every rank has all of the data, in the same order. For "
    "validation alone, the Trainer's keyword is val_shard."
)
_ONE_ORDER = (
    "so splitting it would repeat some samples and leave others out. Shuffle with a generator "
    "that has the same seed on every rank, and that no other thread uses. If each rank has its own "
    "shard, pass shard=False."
)


def require_alike(batches: Sequence[object], peers: Peers, length: int | None) -> None:
    """Refuse unless every rank has these same batches, out of as many."""
    found = peers.all_gather((length, [digest(each) for each in batches]))
    if any(None in digests for _, digests in found):
        raise CommonRefusal(
            "The loader's batches cannot be compared among the ranks, because they cannot be "
            f"pickled or have over a million parts. {_REMEDY}"
        )
    if any(each != found[0] for each in found):
        raise CommonRefusal(f"The loader gives the ranks different batches. {_REMEDY}")


def require_one_data_set(loader: AnyDataLoader, config: ShardConfig) -> None:
    """For an indexed loader, whose ranks will each load only their own batches."""
    peers, indices = config.peers, _first_indices(loader, config)
    found = peers.all_gather((indices and digest(indices), length_of(loader.dataset)))
    is_one_order = all(each == found[0] for each in found)
    if config.shard and not is_one_order:
        raise CommonRefusal(f"The loader's sampler differs between the ranks, {_ONE_ORDER}")
    if config.shard:
        return
    if not is_one_order:
        raise CommonRefusal(f"The loader gives the ranks different samples. {_REMEDY}")
    if indices is None:
        raise CommonRefusal(
            f"The loader's sampler cannot be copied, so the ranks cannot compare it. {_REMEDY}"
        )
    require_alike(load_apart(loader, indices[:BATCHES_COMPARED]), peers, length_of(loader))


def compared_now_and_then(
    batches: Iterator[Share[B]], rng: IsolatedRng, config: ShardConfig
) -> Iterator[Share[B]]:
    """A stream that all ranks read, and that may come to differ, as when a thread draws from it."""

    def compare(count: int, batch: object) -> None:
        with rng:
            numbers = digest(host_state())
        found = config.peers.all_gather((count, digest(batch), numbers))
        counts, contents, draws = (len(set(each)) > 1 for each in zip(*found, strict=True))
        # With shard=True, batches may differ by augmentation that has numbers of its own.
        if counts or (contents and (draws or config.shard is None)):
            raise CommonRefusal(
                f"By its batch {count}, the loader has come to differ between the ranks, "
                f"{_ONE_ORDER} If it differs only by augmentation, pass shard=True."
            )

    count, due, latest = 0, 1, None
    for count, each in enumerate(batches, 1):
        if count == due:
            due += min(count, _BATCHES_BETWEEN_COMPARISONS)
            compare(count, each.batch)
        # The step may edit this rank's batch, which is not the same one on all ranks.
        latest = each.samples
        yield each
    compare(count, latest)


def _first_indices(loader: AnyDataLoader, config: ShardConfig) -> list[object] | None:
    """What the sampler gives for the first batches; ``None`` if drawing them would use it up."""
    tell_loader_epoch(0, loader, config)
    sampler: Any = getattr(loader, index_sampler_name(loader))  # Any: whatever yields indices.
    if any(package_of(type(s)) not in ("torch", "torchdata") for s in with_inner_samplers(sampler)):
        try:
            sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        except (TypeError, RuntimeError):
            return None
    generators = generators_of(with_inner_samplers(sampler))
    with IsolatedRng(config.epoch_seed(config.seed, 0), generators):
        return [list(each) for each in itertools.islice(sampler, BATCHES_DRAWN_AT_ONCE)]
