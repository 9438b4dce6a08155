"""Finding out whether the ranks were given the same data, or each a part of its own."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import attrs
import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from torchbay.core.messages import package_of, warn
from torchbay.data.batches import is_many
from torchbay.data.config import ShardConfig
from torchbay.data.dataloaders import AnyDataLoader, index_sampler_name, length_of
from torchbay.data.digests import digest
from torchbay.data.isolation import IsolatedRng
from torchbay.data.samplers import (
    BATCHES_DRAWN_AT_ONCE,
    distributed_sampler,
    generators_of,
    tell_epoch,
    with_inner_samplers,
)
from torchbay.data.sharding import Peers

#: One is not enough: parts of a stream may start with the same header or padding.
BATCHES_COMPARED = 8

REMEDY = "Pass shard=True if every rank has all of the data, or shard=False if each has its part."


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
            warn(f"The loader's sampler cannot be copied to compare it, so it is split. {REMEDY}")
        return False
    if len({each.dataset for each in starts}) == 1 and _overlap(starts):
        warn(
            "The ranks' loaders give different indices, so each is taken as that rank's own part. "
            f"But the parts overlap, so some samples count more than once. {REMEDY} For the first, "
            "give the sampler the same seed on every rank."
        )
    return True


def are_alike(batches: Sequence[object], peers: Peers, length: int | None = None) -> bool:
    """Whether every rank has these same batches, out of as many."""
    found = peers.all_gather((length, [digest(each) for each in batches]))
    if any(None in digests for _, digests in found):
        warn(
            "The loader's batches cannot be compared among the ranks, because they do not pickle "
            f"or have over a million parts. They are taken as each rank's own. {REMEDY}"
        )
        return False
    return all(each == found[0] for each in found)


def _start_of(loader: AnyDataLoader, config: ShardConfig) -> _Start:
    sampler = getattr(loader, index_sampler_name(loader))
    indices = _first_indices(sampler, loader.dataset, config)
    dataset: Any = loader.dataset  # Any: a Subset takes whatever its indices are.
    while isinstance(dataset, Subset):
        inner: Any = dataset.indices
        indices = indices and [inner[each] for each in indices]
        dataset = dataset.dataset
    return _Start(
        (length_of(dataset), _stored_digest(dataset)),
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


def _stored_digest(dataset: object) -> str | None:
    """Slices such as ``data[rank::ranks]`` have equal lengths and indices, but other contents.

    Only what is stored in memory is looked at: nothing is loaded, and nothing augments it.
    """
    columns = dataset.tensors if type(dataset) is TensorDataset else (dataset,)
    if not all(type(each) in (torch.Tensor, np.ndarray, list, tuple, range) for each in columns):
        return None
    stored: Sequence[Any] = columns  # Any: just those types.
    stride = max(1, len(stored[0]) // BATCHES_COMPARED)
    return digest([each[::stride] for each in stored])


def _overlap(starts: Sequence[_Start]) -> bool:
    parts = [set(each.indices or ()) for each in starts]
    # Up to one index for each rank may be padding, as torch's own sampler adds.
    return sum(map(len, parts)) - len(set().union(*parts)) >= len(parts)
