"""From what the user passed to the source that reads it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from typing_extensions import TypeIs

from torchbay.data.comparison import require_one_data_set
from torchbay.data.dataloaders import is_indexed, is_plain, samples_in_batches
from torchbay.data.indexed import IndexedSource
from torchbay.data.position import Position
from torchbay.data.rng import IsolatedRng, derived_seed
from torchbay.data.samplers import is_split_already
from torchbay.data.source import ShardConfig, Source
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


def source_of(loader: Iterable[B], config: ShardConfig) -> Source[B]:
    require_loader(loader)
    is_split = is_split_already(loader, config)
    if is_indexed(loader) and is_plain(loader) and samples_in_batches(loader):
        if config.peers.world_size > 1 and not is_split:
            require_one_data_set(loader, config)
        return IndexedSource(loader, config, is_split)
    return StreamSource(loader, config, is_split)


def source_of_function(make: Callable[[], Iterable[B]], config: ShardConfig) -> Source[B]:
    """Call `make` with the same random numbers on every rank, and again if a pass uses it up."""

    def made(seed: int, epoch: int) -> Iterable[B]:
        with IsolatedRng(derived_seed(config.epoch_seed(seed, epoch), "loader")):
            loader = make()
        require_loader(loader, "The loader's function returned")
        return loader

    first, is_unused = made(config.seed, 0), True
    if not isinstance(first, Iterator):
        return source_of(first, config)

    def renew(start: Position) -> Iterable[B]:
        nonlocal is_unused
        is_first = is_unused and (start.seed, start.epoch) == (config.seed, 0)
        is_unused = False
        return first if is_first else made(start.seed, start.epoch)

    return StreamSource(first, config, is_split_already(first, config), renew)
