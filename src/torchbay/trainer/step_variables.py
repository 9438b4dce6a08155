"""Noticing that a step keeps variables of its own, which hold only one rank's share."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType

from torch import nn
from torch.utils.data import Dataset

from torchbay.core.messages import first_names, warn
from torchbay.engine.worker import Worker
from torchbay.launch.fingerprints import fingerprint
from torchbay.launch.references import attributes, variables
from torchbay.launch.sources import is_own


@contextlib.contextmanager
def watching_steps(
    steps: Sequence[object], model: nn.Module, worker: Worker, *, is_caller: bool
) -> Iterator[None]:
    """Warn of the variables that change inside, unless the caller ends with every rank's value."""
    start = _digests(steps, model)
    yield
    end = _digests(steps, model)
    by_rank = worker.all_gather(({name for name in end if start.get(name) != end[name]}, end))
    names = sorted({name for changed, _ in by_rank for name in changed})
    if is_caller:
        names = [name for name in names if len({each.get(name) for _, each in by_rank}) > 1]
    if names and worker.is_main:
        held = "only rank 0's share" if is_caller else "none of those changes"
        warn(
            f"The step function changed {first_names(names)} on each rank separately, and the "
            f"script has {held}. Return metrics from the step instead."
        )


def _digests(steps: Sequence[object], model: nn.Module) -> dict[str, str | None]:
    """Of what the steps, and the user's functions that they call, take from around them."""
    parts = dict.fromkeys(map(id, (*model.modules(), *model.parameters(), *model.buffers())), 0)
    found: dict[str, str | None] = {}
    reached = [each for each in steps if each is not None and id(each) not in parts]
    for code in reached:
        for name, value in _named_by(code).items():
            if isinstance(value, FunctionType | MethodType | functools.partial):
                reached += [] if value in reached else [value]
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
