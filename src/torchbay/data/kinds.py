"""From what the user passed to the source that reads it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from typing_extensions import TypeIs

from torchbay.data.dataloaders import has_state, is_indexed, is_plain, samples_in_batches
from torchbay.data.indexed import IndexedSource
from torchbay.data.position import Position
from torchbay.data.rng import IsolatedRng, derived_seed
from torchbay.data.source import LoaderContext, Source
from torchbay.data.stateful import StatefulSource
from torchbay.data.streams import StreamSource
from torchbay.errors import ContractError

B = TypeVar("B")


# Any: it takes a Worker, which lies in a later layer, and what it returns is checked.
def is_loader_function(given: object) -> TypeIs[Callable[..., Any]]:
    return callable(given) and not isinstance(given, Iterable | Dataset)


def require_loader(given: object, subject: str = "The loader is") -> None:
    is_data_set = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
    if isinstance(given, list | tuple) and given and isinstance(given[0], DataLoader):
        raise ContractError(
            f"{subject} a {type(given).__name__} of loaders, but it must give batches. For "
            "validation, name them, as in {'news': a, 'web': b}. To train on several, join their "
            "data sets."
        )
    is_one_batch = isinstance(given, torch.Tensor | Mapping | str)
    if is_data_set or is_one_batch or not isinstance(given, Iterable):
        raise ContractError(
            f"{subject} a {type(given).__name__}, but a loader must be an iterable of batches. "
            "Wrap a data set in a DataLoader, or pass a list of batches."
        )


def source_of(
    given: Iterable[B] | Callable[[], Iterable[B]],
    context: LoaderContext,
    shard: bool | None,
    accumulate: int,
    may_prefetch: bool,
) -> Source[B]:
    """A function is called with the same random numbers on every rank, and again if need be."""

    def made(seed: int, epoch: int) -> Iterable[B]:
        if not is_loader_function(given):
            require_loader(given)
            return given
        with IsolatedRng(derived_seed(context.epoch_seed(seed, epoch, shard), "loader")):
            returned: Iterable[B] = given()
        require_loader(returned, "The loader's function returned")
        return returned

    loader, is_unused = made(context.seed, 0), True

    def renew(start: Position) -> Iterable[B]:
        nonlocal is_unused
        is_first = is_unused and (start.seed, start.epoch) == (context.seed, 0)
        is_unused = False
        return loader if is_first else made(start.seed, start.epoch)

    if is_indexed(loader) and is_plain(loader) and samples_in_batches(loader):
        return IndexedSource(loader, context, shard, may_prefetch)
    is_renewed = loader is not given and isinstance(loader, Iterator)
    kind = StatefulSource[B] if has_state(loader) else StreamSource[B]
    return kind(loader, context, shard, accumulate, renew if is_renewed else None)
