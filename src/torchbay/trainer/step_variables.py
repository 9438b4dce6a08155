"""Noticing that a step keeps variables of its own, which hold only one rank's share."""

import collections
import functools
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType
from typing import TypeAlias

from torch import nn
from torch.utils.data import Dataset

from torchbay.core.messages import first_names, warn
from torchbay.launch.fingerprints import fingerprint
from torchbay.launch.references import attributes, variables
from torchbay.launch.sources import is_own

Digests: TypeAlias = Mapping[str, str | None]


class StepVariables:
    """What the steps, and the user's functions that they call, take from around them."""

    def __init__(self, steps: Sequence[object], model: nn.Module) -> None:
        self._steps, self._model = [each for each in steps if each is not None], model

    def digests(self) -> dict[str, str | None]:
        if not self._steps:
            return {}
        model = self._model
        parts = dict.fromkeys(map(id, (*model.modules(), *model.parameters(), *model.buffers())), 0)
        found: dict[str, str | None] = {}
        waiting, seen = collections.deque(self._steps), set(parts)
        while waiting:
            if id(code := waiting.popleft()) in seen:
                continue
            seen.add(id(code))
            for name, value in _named_by(code).items():
                if isinstance(value, FunctionType | MethodType | functools.partial):
                    waiting.append(value)
                elif name not in found and not isinstance(value, Dataset):
                    found[name] = fingerprint(value, parts, is_shallow=True)
        return found


def _named_by(code: object) -> Mapping[str, object]:
    if isinstance(code, FunctionType):
        home = code.__globals__.get("__name__", "")
        # A closure may arrive without its module.
        return variables(code) if is_own(home) or home not in sys.modules else {}
    if isinstance(code, MethodType):
        return {"method": code.__func__, type(code.__self__).__name__: code.__self__}
    if isinstance(code, functools.partial):
        given = {f"argument {at}": each for at, each in enumerate(code.args)}
        return {"function": code.func, **given, **code.keywords}
    return {f"{type(code).__name__}.{name}": each for name, each in attributes(code).items()}


def warn_of_step_variables(by_rank: Sequence[tuple[Digests, Digests]], is_here: bool) -> None:
    """`by_rank` has the digests at the start and at the end. `is_here`: whether we were rank 0."""
    changed = [name for start, end in by_rank for name in end if start.get(name) != end[name]]
    if names := [
        name
        for name in dict.fromkeys(changed)
        if not is_here or len({end.get(name) for _, end in by_rank}) > 1
    ]:
        held = "only rank 0's share" if is_here else "none of those changes"
        warn(
            f"The step function changed {first_names(names)} on each rank separately, and this "
            f"process has {held}. Return metrics from the step instead."
        )
