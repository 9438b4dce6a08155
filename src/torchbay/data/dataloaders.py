"""Telling the kinds of ``DataLoader`` apart, and copying one so that the user's is untouched."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeAlias, TypeGuard

import attrs
import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    default_collate,
)

from torchbay.core.messages import package_of
from torchbay.data.batches import clone, pin
from torchbay.data.rng import derived_seed

# Any: a DataLoader's parameter is the type of a sample, which is of no concern.
AnyDataLoader: TypeAlias = DataLoader[Any]


def is_indexed(loader: object) -> TypeGuard[AnyDataLoader]:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_plain(loader: AnyDataLoader) -> bool:
    """Whether it gives one batch for each list of indices, in the way of torch's own class."""
    names = ("__iter__", "__len__", "_get_iterator")
    is_inherited = all(getattr(type(loader), name) is getattr(DataLoader, name) for name in names)
    return is_inherited and not has_state(loader)


def yields_what_it_collates(loader: AnyDataLoader) -> bool:
    methods = (type(loader).__iter__, type(loader)._get_iterator)  # noqa: SLF001 - torch's hook
    return all(package_of(each) in ("torch", "torchdata") for each in methods)


def gives_new_batches(loader: AnyDataLoader) -> bool:
    """Whether no batch can share memory with the data set, or with another batch."""
    return loader.batch_sampler is not None and loader.collate_fn is default_collate


def with_inner_datasets(dataset: object) -> Iterator[object]:
    """The data set, and those inside torch's wrappers, which do not pass `set_epoch` on."""
    yield dataset
    if isinstance(dataset, Subset):
        yield from with_inner_datasets(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | ChainDataset | StackDataset):
        inner = dataset.datasets
        # A chain may hold an iterator of data sets, which looking would use up.
        for each in (
            inner.values() if isinstance(inner, dict) else inner if isinstance(inner, Sized) else ()
        ):
            yield from with_inner_datasets(each)


def has_state(loader: object) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


def samples_in_batches(loader: AnyDataLoader) -> bool:
    """Whether its sampler gives a list of indices for each batch."""
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


def index_sampler_name(loader: AnyDataLoader) -> str:
    """The attribute that the loader iterates for its indices."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def length_of(thing: object) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):  # It wraps something that has no length.
        return None


@attrs.define
class Collated:
    """A batch on its way out of a loader, perhaps through a worker and the pinning thread."""

    batch: Any  # Any: the collate function decides.
    #: ``None`` if the loader does not batch samples itself.
    samples: int | None

    def pin_memory(self) -> "Collated":
        """torch calls this, in place of pinning every tensor that it finds."""
        return Collated(pin(self.batch), self.samples)


@attrs.frozen
class _Collate:
    collate: Callable[[Any], object]
    is_batching: bool
    copies: bool

    def __call__(self, data: Any) -> Collated:
        samples = len(data) if self.is_batching and isinstance(data, list) else None
        batch = self.collate(data)
        return Collated(clone(batch) if self.copies else batch, samples)


class Relay:
    """A sampler that can be pointed elsewhere, so that persistent workers live on."""

    def __init__(self) -> None:
        self.items: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        return self.items


def copy_of(loader: AnyDataLoader, **changes: object) -> AnyDataLoader:
    """A copy that keeps the class, the collate function and every setting of the workers."""
    twin = copy.copy(loader)
    # A DataLoader refuses plain assignment to most of these.
    vars(twin).update(changes, in_order=True, _iterator=None)
    vars(twin).pop("_get_iterator", None)  # That of `seed_workers` starts the original.
    return twin


def keeping_workers(new: AnyDataLoader, old: AnyDataLoader) -> AnyDataLoader:
    """The new copy of a loader, with the old one's persistent workers."""
    # Their copies of a data set would never hear of the next epoch.
    if not any(hasattr(each, "set_epoch") for each in with_inner_datasets(new.dataset)):
        new._iterator = old._iterator  # noqa: SLF001 - where torch keeps them
    return new


def collating(loader: AnyDataLoader, pinned: bool) -> dict[str, object]:
    """The changes for `copy_of` that make the loader yield `Collated` records."""
    return {
        "collate_fn": _Collate(
            loader.collate_fn, loader.batch_sampler is not None, not gives_new_batches(loader)
        ),
        "pin_memory": loader.pin_memory or pinned,
    }


def seed_workers(loader: AnyDataLoader, seed: int, epoch: int, rank: int) -> None:
    """Otherwise the seeds of the loader's workers would be drawn from the global state."""
    loader.generator = torch.Generator().manual_seed(derived_seed(seed, epoch, "workers", rank))
    if torch.get_default_device().type != "cpu":
        vars(loader)["_get_iterator"] = functools.partial(_start_on_host, weakref.ref(loader))


def _start_on_host(reference: "weakref.ref[AnyDataLoader]") -> object:
    """torch draws the workers' seed on the default device, where our generator cannot."""
    loader = reference()
    assert loader is not None
    with torch.device("cpu"):
        return type(loader)._get_iterator(loader)  # noqa: SLF001 - torch's hook
