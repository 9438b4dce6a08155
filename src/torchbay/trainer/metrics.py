"""What a step returns, and its running means."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchbay.distributed.collectives import as_float
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError

StepOutput: TypeAlias = Tensor | Mapping[str, Tensor | float]
# Any: a DataLoader does not know the type of its batches, and the Trainer checks the model's.
Step: TypeAlias = Callable[[Any, Any], StepOutput]
SumsState: TypeAlias = dict[str, tuple[float, float, int]]

# float32 sums lose small terms as they grow, and not every device has float64.
_STEPS_BETWEEN_READS = 1024


def as_metrics(output: object) -> Mapping[str, object]:
    if isinstance(output, Tensor):
        return {"loss": output}
    if isinstance(output, Mapping):
        return output
    raise ContractError(
        f"The step returned {type(output).__name__}, but it must return the loss as a tensor, or "
        "a mapping with 'loss' and other scalars."
    )


def loss_of(metrics: Mapping[str, object]) -> Tensor:
    loss = metrics.get("loss")
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss
    if "loss" not in metrics:
        problem = f"returned the keys {list(metrics)} and no 'loss'"
    elif not isinstance(loss, Tensor) or not loss.requires_grad:
        problem = f"returned a loss that has no gradient ({loss!r})"
    else:
        problem = f"returned a loss of shape {tuple(loss.shape)}"
    raise ContractError(
        f"The step {problem}. Return the batch's mean loss, as a tensor that came out of the "
        "model, alone or under the key 'loss'."
    )


class LazyMetrics(Mapping[str, float]):
    """A step's metrics, left on the device until somebody asks."""

    def __init__(self, metrics: Mapping[str, object]) -> None:
        self._metrics = {f"train/{name}": value for name, value in metrics.items()}

    def __getitem__(self, name: str) -> float:
        return as_float(name, self._metrics[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


class _Sum:
    def __init__(self, device: torch.device, read: float, unread: float, samples: int) -> None:
        self.read, self.samples = read, samples
        self.unread = torch.tensor(unread, dtype=torch.float32).to(device)


class Means:
    """Means over samples. Sums grow in place on the device, so that a step reads nothing back."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sums: dict[str, _Sum] = {}
        self._steps = 0

    def add(self, metrics: Mapping[str, object], samples: int) -> None:
        if not samples:
            return
        for name, value in metrics.items():
            total = self._sums.get(name)
            if total is None:
                total = self._sums[name] = _Sum(self._worker.device, 0.0, 0.0, 0)
            total.samples += samples
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.detach()
                total.unread.add_(value.reshape(()) if value.ndim else value, alpha=samples)
            else:
                total.read += as_float(name, value) * samples
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS == 0:
            for total in self._sums.values():
                total.read += float(total.unread)
                total.unread.zero_()

    def over_ranks(self, prefix: str = "") -> dict[str, float]:
        merged = _merge([sums for _, sums in self.states()])
        return {f"{prefix}{name}": total / samples for name, (total, _, samples) in merged.items()}

    def states(self) -> list[tuple[int, SumsState]]:
        """Every rank's steps and sums."""
        own = {
            name: (each.read, float(each.unread), each.samples) for name, each in self._sums.items()
        }
        return self._worker.all_gather((self._steps, own))

    def restore(self, states: Sequence[tuple[int, SumsState]]) -> None:
        worker = self._worker
        if len(states) == worker.world_size:
            self._steps, own = states[worker.rank]
        else:
            own = _merge([sums for _, sums in states]) if worker.is_main else {}
        self._sums = {name: _Sum(worker.device, *parts) for name, parts in own.items()}


def _merge(states: Sequence[SumsState]) -> SumsState:
    merged: SumsState = {}
    for state in states:
        for name, (read, unread, samples) in state.items():
            total, _, count = merged.get(name, (0.0, 0.0, 0))
            merged[name] = total + read + unread, 0.0, count + samples
    return merged
