"""Making one batch out of several."""

import copy
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import attrs
import numpy as np
import torch

from torchbay.core.messages import short_repr
from torchbay.data.batches import DEEPEST, count_samples, too_deep
from torchbay.distributed.trees import field_names
from torchbay.errors import ContractError


# Any, throughout: the result has the shape of the parts, whatever that is.
def join_batches(batches: Sequence[Any], samples: Sequence[int]) -> Any:
    """Join a loader's batches, which have so many `samples`, along their first dimension."""
    return _Joiner(samples, None, are_outputs=False).join(batches, 1)


def join_outputs(
    outputs: Sequence[Any], samples: Sequence[int], order: Sequence[int] | None = None
) -> Any:
    """Join what a step returned for each batch, and put the rows in `order`."""
    return _Joiner(samples, order, are_outputs=True).join(outputs, 1)


@attrs.frozen
class _Joiner:
    samples: Sequence[int]
    order: Sequence[int] | None
    are_outputs: bool

    def join(self, parts: Sequence[Any], depth: int) -> Any:
        first, order = parts[0], self.order

        def column(cells: Sequence[object]) -> object:
            return self.join(cells, depth + 1)

        if depth > DEEPEST:
            raise too_deep()
        if first is None:
            return None
        if isinstance(first, torch.Tensor | np.ndarray):
            rows = _join_arrays(parts)
            return rows[_checked_order(rows, order)] if order else rows
        if isinstance(first, Mapping):
            _require_same_keys(parts)
            return {key: column([part[key] for part in parts]) for key in first}
        if (names := field_names(first)) is not None:
            record = copy.copy(first)
            for name in names:
                object.__setattr__(record, name, column([getattr(part, name) for part in parts]))
            return record
        if not isinstance(first, list | tuple):
            return list(parts)
        if self._holds_columns(parts):
            columns = [column(cells) for cells in zip(*parts, strict=True)]
            return getattr(type(first), "_make", type(first))(columns)
        items = [item for part in parts for item in part]
        return [items[at] for at in _checked_order(items, order)] if order else items

    def _holds_columns(self, parts: Sequence[Sequence[object]]) -> bool:
        """Whether these are like ``[inputs, labels]``, and not one item for each sample."""
        first, counted = parts[0], list(zip(parts, self.samples, strict=True))
        if len({len(part) for part in parts}) > 1:
            return False
        if any(len(part) != samples for part, samples in counted):
            return not all(isinstance(item, str | int | float) for item in first)
        if not all(_is_column(item, samples) for part, samples in counted for item in part):
            return False
        # There are as many items as samples, and each is as long: their shapes fit both readings.
        kinds = {
            (type(each), getattr(each, "dtype", 0), getattr(each, "ndim", 0)) for each in first
        }
        if not self.are_outputs or isinstance(first, tuple) or len(kinds) > 1 or len(first) == 1:
            return True
        raise ContractError(
            f"The step function returned a list of {len(first)} items of length {len(first)} for "
            f"{len(first)} samples, which can be read in two ways. If each item covers the whole "
            "batch, return a tuple. Otherwise stack the items into one tensor."
        )


def _checked_order(rows: Sized, order: Sequence[int]) -> list[int]:
    if len(rows) != len(order):
        raise ContractError(
            f"The step function returned {len(rows)} rows for {len(order)} samples, so they cannot "
            "be put in the order of the data set. Return one row for each sample, or use a loader "
            "that takes the samples in order."
        )
    return list(order)


def _is_column(item: object, samples: int) -> bool:
    return (
        isinstance(item, torch.Tensor | np.ndarray | Mapping | list | tuple)
        and getattr(item, "ndim", 1) > 0
        and count_samples(item) == samples
    )


def _require_same_keys(parts: Sequence[Mapping[object, object]]) -> None:
    for part in parts:
        if set(part) != set(parts[0]):
            raise ContractError(
                f"A batch with the keys {short_repr(list(parts[0]))} cannot be concatenated with "
                f"one that has {short_repr(list(part))}. Give every batch the same keys."
            )


def _join_arrays(parts: Sequence[Any]) -> Any:
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) > 1:
        raise ContractError(
            f"Rows of the shapes {short_repr(sorted(shapes))} cannot be concatenated: all must "
            "have the same shape. Pad them to a fixed size, or give a list with an item for each "
            "sample."
        )
    if isinstance(parts[0], torch.Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])  # type: ignore[no-untyped-call]
    return np.concatenate([np.atleast_1d(part) for part in parts])
