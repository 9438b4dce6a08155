"""Finding out whether the ranks were given the same data, or each a part of its own."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import attrs
from torch.utils.data import Subset

from torchbay.core.messages import package_of, short_repr, warn
from torchbay.data.batches import is_many
from torchbay.data.dataloaders import AnyDataLoader, index_sampler_name, length_of
from torchbay.data.fingerprints import attribute_digests, sample_digests, stored_digest
from torchbay.data.rng import IsolatedRng
from torchbay.data.samplers import (
    BATCHES_DRAWN_AT_ONCE,
    distributed_sampler,
    generators_of,
    tell_epoch,
    with_inner_samplers,
)
from torchbay.data.sharding import Peers
from torchbay.data.source import ShardConfig
from torchbay.distributed.digests import digest

#: One is not enough: parts of a stream may start with the same header or padding.
BATCHES_COMPARED = 8

REMEDY = (
    "Pass shard=True if every rank has all of the data, or shard=False if each already has its own "
    "shard."
)


@attrs.frozen
class _Start:
    """What an indexed loader starts with, on one rank."""

    #: The length of the data set under any `Subset`, and a digest of it if it is plain memory.
    dataset: tuple[int | None, str | None]
    #: Those of the outermost data set, and of the sampler.
    lengths: tuple[int | None, int | None]
    #: The first indices, into the innermost data set. ``None`` if they cannot be drawn.
    indices: list[object] | None


def is_indexed_split(loader: AnyDataLoader, config: ShardConfig) -> bool:
    """Whether each rank has its own part of an indexed data set. No sample is loaded."""
    peers = config.peers
    if peers.world_size == 1:
        return False
    if distributed_sampler(loader, peers) is not None:
        return True
    if config.shard is not None:
        return not config.shard
    starts = peers.all_gather(_start_of(loader, config))
    if all(each == starts[0] for each in starts):
        if starts[0].indices is None:
            warn(
                "The loader's sampler cannot be copied, so the ranks cannot compare it. torchbay "
                f"assumes that every rank has all of the data, and splits it. {REMEDY}"
            )
        _warn_if_attributes_differ(loader.dataset, peers)
        return False
    if len({each.dataset for each in starts}) == 1 and _overlap([e.indices or () for e in starts]):
        warn(
            "The ranks' loaders give different indices, so torchbay does not split them. But they "
            f"overlap, so some samples count more than once. {REMEDY} With shard=True, give the "
            "sampler the same seed on every rank."
        )
    return True


def are_alike(batches: Sequence[object], peers: Peers, length: int | None = None) -> bool:
    """Whether every rank has these same batches, out of as many."""
    found = peers.all_gather((length, [digest(each) for each in batches]))
    if any(None in digests for _, digests in found):
        warn(
            "The loader's batches cannot be compared among the ranks, because they cannot be "
            "pickled or have over a million parts. torchbay assumes that each rank already has its "
            f"own shard. {REMEDY}"
        )
        return False
    if all(each == found[0] for each in found):
        return True
    by_batch = zip(*(digests for _, digests in found), strict=False)
    common = {each[0] for each in by_batch if len(set(each)) == 1}  # Such as a header.
    own = zip(batches, found[peers.rank][1], strict=True)
    samples = [
        sample for batch, name in own if name not in common for sample in sample_digests(batch)
    ]
    by_rank = peers.all_gather(samples)
    # Data in which samples repeat by nature proves nothing.
    if all(len(set(each)) == len(each) for each in by_rank) and _overlap(by_rank):
        warn(
            "The ranks' loaders give different batches, so torchbay does not split them. But they "
            f"overlap, so some samples count more than once. {REMEDY} With shard=True, shuffle "
            "with the same seed on every rank."
        )
    return False


def _warn_if_attributes_differ(dataset: object, peers: Peers) -> None:
    """Parts of equal length have equal indices. What they were made from may still show them."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    own, *others = peers.all_gather(dict(attribute_digests(dataset, type(dataset).__name__)))
    if names := [name for name in own for theirs in others if theirs.get(name) != own[name]]:
        warn(
            "The loader has the same indices on every rank, so it is split among them. But "
            f"{short_repr(names[0])} differs between the ranks. If each rank already has its own "
            f"shard, splitting it again leaves samples out. {REMEDY}"
        )


def _start_of(loader: AnyDataLoader, config: ShardConfig) -> _Start:
    sampler = getattr(loader, index_sampler_name(loader))
    indices = _first_indices(sampler, loader.dataset, config)
    dataset: Any = loader.dataset  # Any: a Subset takes whatever its indices are.
    while isinstance(dataset, Subset):
        inner: Any = dataset.indices
        indices = indices and [inner[each] for each in indices]
        dataset = dataset.dataset
    return _Start(
        (length_of(dataset), stored_digest(dataset)),
        (length_of(loader.dataset), length_of(sampler)),
        indices and [_plain_index(each) for each in indices],
    )


def _first_indices(sampler: Any, dataset: object, config: ShardConfig) -> list[object] | None:
    samplers = with_inner_samplers(sampler)
    if any(package_of(type(each)) not in ("torch", "torchdata") for each in samplers):
        try:  # Drawing may advance it, or use it up.
            sampler = copy.deepcopy(sampler, {id(dataset): dataset})
        except (TypeError, RuntimeError):
            return None
        samplers = with_inner_samplers(sampler)
    tell_epoch(0, *samplers)
    indices: list[object] = []
    with IsolatedRng(config.epoch_seed(config.seed, 0), generators_of(samplers)):
        for drawn in itertools.islice(sampler, BATCHES_DRAWN_AT_ONCE):
            indices.extend(drawn if is_many(drawn) else [drawn])
    return indices


def _plain_index(index: object) -> object:
    with contextlib.suppress(TypeError):  # A tensor claims to be an index whatever its shape.
        if isinstance(index, SupportsIndex):
            return operator.index(index)
    return digest(index)


def _overlap(by_rank: Sequence[Sequence[object]]) -> bool:
    parts = list(map(set, by_rank))
    # Up to one index for each rank may be padding, as torch's own sampler adds.
    return sum(map(len, parts)) - len(set().union(*parts)) >= len(parts)
