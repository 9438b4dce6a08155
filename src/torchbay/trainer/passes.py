"""One pass over a loader without training: evaluation and prediction."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import nn

from torchbay.data.batches import mover
from torchbay.data.joining import join
from torchbay.data.loader import PreparedLoader
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.trainer.metrics import Means, Step, as_metrics


def prepared(
    worker: Worker, loader: Iterable[object], accumulate: int = 1
) -> PreparedLoader[object]:
    # Every worker has the same list of batches, so it cannot be split already.
    return worker.prepare_loader(loader, accumulate=accumulate, deal=isinstance(loader, Sequence))


def no_batches(role: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The {role} gave no batches, and a pass needs one. Check its data set and drop_last. "
        "A generator is used up after one pass: give a list or a DataLoader."
    )


# no_grad, because inference_mode fails on some devices.
@torch.no_grad()
def evaluate(
    worker: Worker, model: nn.Module, loader: PreparedLoader[object], step: Step, prefix: str = ""
) -> dict[str, float]:
    means = Means(worker)
    for batch in loader:
        with worker.autocast():
            output = step(model, batch)
        means.add(as_metrics(output), loader.samples)
    if not (result := means.over_ranks(prefix)):
        raise no_batches("loader for evaluation")
    return result


# Any: as for `Step`.
@torch.no_grad()
def predict(
    worker: Worker,
    model: nn.Module,
    loader: PreparedLoader[object],
    step: Callable[[Any, Any], object],
) -> object:
    to_host = mover(torch.device("cpu"))
    own = []
    for turn, batch in enumerate(loader):
        with worker.autocast():
            output = step(model, batch)
        if loader.samples:
            own.append(((turn, worker.rank), to_host(output), loader.samples, loader.indices))
    gathered = [each for theirs in worker.all_gather(own) for each in theirs]
    if not gathered:
        raise no_batches("loader for prediction")
    _, outputs, counts, indices = zip(*sorted(gathered, key=operator.itemgetter(0)), strict=True)
    return join(outputs, counts, _data_set_order(indices))


def _data_set_order(batches: Sequence[Sequence[object] | None]) -> list[int] | None:
    """Where each row has to come from; ``None`` if the order is right or cannot be known."""
    indices = [index for batch in batches for index in batch or [None]]
    numbers = [operator.index(each) for each in indices if isinstance(each, SupportsIndex)]
    if len(numbers) < len(indices) or numbers == sorted(numbers):
        return None
    return sorted(range(len(numbers)), key=numbers.__getitem__)
