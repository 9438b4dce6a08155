"""Making one batch out of several."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchbay.data.batches import count_samples, field_names
from torchbay.errors import ContractError


# Any: the result has the shape of the parts, whatever that is.
def join(parts: Sequence[Any], counts: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Join batches of `counts` samples along their first dimension, and put the rows in `order`."""
    first = parts[0]

    def column(cells: Sequence[object]) -> object:
        return join(cells, counts, order)

    if first is None:
        return None
    if isinstance(first, torch.Tensor | np.ndarray):
        rows = _join_arrays(parts)
        return rows[list(order)] if order is not None and len(rows) == len(order) else rows
    if isinstance(first, Mapping):
        return {key: column([part[key] for part in parts]) for key in first}
    if (names := field_names(first)) is not None:
        record = copy.copy(first)
        for name in names:
            object.__setattr__(record, name, column([getattr(part, name) for part in parts]))
        return record
    if not isinstance(first, list | tuple):
        return list(parts)
    if _holds_columns(parts, counts):
        columns = [column(cells) for cells in zip(*parts, strict=True)]
        return getattr(type(first), "_make", type(first))(columns)
    items = [item for part in parts for item in part]
    return [items[at] for at in order] if order is not None and len(items) == len(order) else items


def _holds_columns(parts: Sequence[Sequence[object]], counts: Sequence[int]) -> bool:
    """Whether these are like ``[inputs, labels]``, and not one item for each sample."""
    if len({len(part) for part in parts}) > 1:
        return False
    if any(len(part) != count for part, count in zip(parts, counts, strict=True)):
        return not all(isinstance(item, str | int | float) for item in parts[0])
    return all(
        isinstance(item, torch.Tensor | np.ndarray | Mapping | list | tuple)
        and getattr(item, "ndim", 1) > 0
        and count_samples(item) == count
        for part, count in zip(parts, counts, strict=True)
        for item in part
    )


def _join_arrays(parts: Sequence[Any]) -> Any:
    shapes = {tuple(part.shape[1:]) for part in parts}
    if len(shapes) > 1:
        raise ContractError(
            f"Rows of the shapes {sorted(shapes)} cannot be joined: all must have one shape. "
            "Pad them to a fixed size, or give a list with an item for each sample."
        )
    if isinstance(parts[0], torch.Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])  # type: ignore[no-untyped-call]
    return np.concatenate([np.atleast_1d(part) for part in parts])
