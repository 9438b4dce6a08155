"""Making sure that the data which torchbay splits is the same on every rank."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torchbay.data.dataloaders import AnyDataLoader, length_of
from torchbay.data.probing import load_apart
from torchbay.data.rng import IsolatedRng, host_state
from torchbay.data.sharding import Indices, Peers, Share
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


def require_one_data_set(
    loader: AnyDataLoader, indices: list[Indices], peers: Peers, shard: bool | None
) -> None:
    """For an indexed loader, whose ranks will each load only their own batches."""
    if len(set(peers.all_gather((digest(indices), length_of(loader.dataset))))) > 1:
        raise CommonRefusal(
            f"The loader's sampler differs between the ranks, {_ONE_ORDER}"
            if shard
            else f"The loader gives the ranks different samples. {_REMEDY}"
        )
    if not shard:
        first = next(load_apart(loader, indices[:BATCHES_COMPARED]))
        require_alike(first, peers, length_of(loader))


def compared_once(batches: Iterator[B], indices: Indices, peers: Peers) -> Iterator[B]:
    """An epoch of an indexed loader. One rank may look at its first batches alone."""

    def compare() -> Iterator[B]:
        if len(set(peers.all_gather(digest(indices)))) > 1:
            raise CommonRefusal(
                "The ranks read this epoch in different orders, which repeats some samples and "
                "leaves others out. Each pass starts a new epoch, so if one rank looks at a batch "
                "alone, call loader.set_epoch(epoch) on every rank afterwards. A sampler needs "
                "the same seed on every rank."
            )
        yield from ()

    return itertools.chain(itertools.islice(batches, BATCHES_COMPARED), compare(), batches)


def compared_now_and_then(
    batches: Iterator[Share[B]], rng: IsolatedRng, peers: Peers, shard: bool | None
) -> Iterator[Share[B]]:
    """A stream that all ranks read, and that may come to differ, as when a thread draws from it."""

    def compare(count: int, batch: object) -> None:
        with rng:
            numbers = digest(host_state())
        found = peers.all_gather((count, digest(batch), numbers))
        counts, contents, draws = (len(set(each)) > 1 for each in zip(*found, strict=True))
        # With shard=True, batches may differ by augmentation that has numbers of its own.
        if counts or (contents and (draws or shard is None)):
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
