"""What a step returns, and its means: over one optimizer step, and over an epoch."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from torchbay.core.messages import short_repr
from torchbay.distributed.collectives import as_float
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError

# object, because a TypedDict is a mapping of nothing narrower.
StepOutput: TypeAlias = Tensor | Mapping[str, object]


def means_of(output: object, *, has_rows: bool = False) -> Mapping[str, object]:
    """The entries that are means over the batch. With `has_rows`, others are left out."""
    if isinstance(output, Tensor):
        return {"loss": output}
    if not isinstance(output, Mapping):
        raise ContractError(
            f"The step function returned {type(output).__name__}, but it must return the loss as "
            "a tensor, or a mapping with 'loss' and other scalars."
        )
    if type(output) is not dict and dataclasses.is_dataclass(type(output)):
        # A model's own output, as Hugging Face's, has logits and caches beside its losses.
        return {
            name: value
            for name, value in output.items()
            if isinstance(value, Tensor) and not _is_rows(name, value)
        }
    if has_rows:
        return {name: value for name, value in output.items() if not _is_rows(name, value)}
    return output


def rows_of(output: object) -> dict[str, object]:
    """The entries that have a row for each sample."""
    entries = output.items() if isinstance(output, Mapping) else ()
    return {name: value for name, value in entries if _is_rows(name, value)}


def loss_of(metrics: Mapping[str, object]) -> Tensor:
    loss = metrics.get("loss")
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss
    if "loss" not in metrics:
        problem = f"returned the keys {short_repr(list(metrics))} and no 'loss'"
    elif not isinstance(loss, Tensor) or not loss.requires_grad:
        problem = f"returned a loss that has no gradient ({short_repr(loss)})"
    else:
        problem = f"returned a loss of shape {tuple(loss.shape)}"
    raise ContractError(
        f"The step function {problem}. Return the batch's mean loss as a scalar tensor that was "
        "computed from the model, alone or under the key 'loss'."
    )


def _is_rows(name: str, value: object) -> bool:
    return name != "loss" and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0)


SumsState: TypeAlias = dict[str, tuple[float, float, float]]

# float32 sums lose small terms as they grow, and not every device has float64.
_STEPS_BETWEEN_READS = 1024


class StepMetrics(Mapping[str, float]):
    """The means over this rank's batches of one step, left on the device until somebody asks."""

    def __init__(self, batches: Iterable[tuple[Mapping[str, object], float]]) -> None:
        """Each batch has its metrics and its size, which is 0 if it does not count."""
        self._terms: dict[str, list[tuple[object, float]]] = {}
        for metrics, size in batches:
            for name, value in metrics.items():
                self._terms.setdefault(f"train/{name}", []).append((value, size))

    def __getitem__(self, name: str) -> float:
        total, _, size = self._sum(name)
        # A rank that only repeats a batch still has that batch's figures to show.
        return total / size if size else as_float(name, self._terms[name][-1][0])

    def __contains__(self, name: object) -> bool:
        return name in self._terms

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms)

    def __len__(self) -> int:
        return len(self._terms)

    def setdefault(self, name: str, value: object) -> None:
        """A figure of the step as a whole, unless the step function has one of that name."""
        if value is not None:
            self._terms.setdefault(name, [(value, 1)])

    def over_ranks(self, worker: Worker) -> dict[str, float]:
        """The means over the batches of all ranks. Every rank must call this."""
        return _means(worker.all_gather({name: self._sum(name) for name in self}), "")

    def _sum(self, name: str) -> tuple[float, float, float]:
        terms = self._terms[name]
        total = sum(as_float(name, value) * size for value, size in terms if size)
        return total, 0.0, sum(size for _, size in terms)


class _Sum:
    def __init__(self, device: torch.device, read: float, unread: float, size: float) -> None:
        self.read, self.size = read, size
        self.unread = torch.tensor(unread, dtype=torch.float32).to(device)


class Means:
    """Weighted means. Sums grow in place on the device, so that a step reads nothing back."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sums: dict[str, _Sum] = {}
        self._steps = 0

    def add(self, metrics: Mapping[str, object], size: float) -> None:
        if not size:
            return
        for name, value in metrics.items():
            total = self._sums.get(name)
            if total is None:
                total = self._sums[name] = _Sum(self._worker.device, 0.0, 0.0, 0)
            total.size += size
            if type(value) is Tensor and value.is_cpu and not value.ndim:
                total.read += value.item() * size  # It is on the host, so reading costs least.
            elif isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach()
                total.unread.add_(value.reshape(()) if value.ndim else value, alpha=size)
            else:
                total.read += as_float(name, value) * size
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS == 0:
            for total in self._sums.values():
                total.read += float(total.unread)
                total.unread.zero_()

    def clear(self) -> None:
        self._sums, self._steps = {}, 0

    def over_ranks(self, prefix: str = "") -> dict[str, float]:
        return _means([sums for _, sums in self.states()], prefix)

    def states(self) -> list[tuple[int, SumsState]]:
        """Every rank's steps and sums."""
        own = {
            name: (each.read, float(each.unread), each.size) for name, each in self._sums.items()
        }
        return self._worker.all_gather((self._steps, own))

    def restore(self, states: Sequence[tuple[int, SumsState]]) -> None:
        worker = self._worker
        if len(states) == worker.world_size:
            self._steps, own = states[worker.rank]
        else:
            own = _merge([sums for _, sums in states]) if worker.is_main else {}
        self._sums = {name: _Sum(worker.device, *parts) for name, parts in own.items()}


def _means(states: Sequence[SumsState], prefix: str) -> dict[str, float]:
    sums = _merge(states).items()
    return {f"{prefix}{name}": total / size for name, (total, _, size) in sums if size}


def _merge(states: Sequence[SumsState]) -> SumsState:
    merged: SumsState = {}
    for state in states:
        for name, (read, unread, size) in state.items():
            total, _, count = merged.get(name, (0.0, 0.0, 0))
            merged[name] = total + read + unread, 0.0, count + size
    return merged
