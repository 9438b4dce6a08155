"""Walking the nested dicts, lists and tuples of a state."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

#: The keys and indices that lead to a value.
KeyPath: TypeAlias = tuple[object, ...]


# Any: a state holds whatever its owner put there.
def map_tensors(value: Any, change: Callable[[Tensor, KeyPath], object], at: KeyPath = ()) -> Any:
    """A copy with each tensor changed, and with NumPy's scalars as Python's."""
    if isinstance(value, Tensor):
        return change(value, at)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        changed = copy.copy(value)  # A model's state carries its layers' versions in an attribute.
        for key, part in value.items():
            changed[key] = map_tensors(part, change, (*at, key))
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_tensors(part, change, (*at, i)) for i, part in enumerate(value))
    return value


def tensors_in(value: object) -> dict[KeyPath, Tensor]:
    found: dict[KeyPath, Tensor] = {}
    map_tensors(value, lambda tensor, at: found.setdefault(at, tensor))
    return found
