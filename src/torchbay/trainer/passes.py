"""One pass over a loader without training: evaluation and prediction."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from torchbay.core.messages import short_repr, warn
from torchbay.data.batches import mover
from torchbay.data.dataloaders import is_indexed
from torchbay.data.joining import join_outputs
from torchbay.data.kinds import is_loader_function
from torchbay.data.loader import PreparedLoader, weighted_batches
from torchbay.data.sharding import WeightedBatch
from torchbay.distributed.collectives import as_float
from torchbay.distributed.trees import leaves
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.trainer.metrics import Means, means_of, rows_of
from torchbay.trainer.modes import in_eval_mode
from torchbay.trainer.running import ModelRun
from torchbay.trainer.settings import Pass

_TO_HOST = mover(torch.device("cpu"))


def prepare(
    worker: Worker, job: Pass, shard: bool | None, accumulate: int = 1
) -> PreparedLoader[object]:
    given = job.loader
    # As a function, a list is compared among the ranks like any other loader.
    loader = given if is_loader_function(given) else lambda _: given
    return worker.prepare_loader(
        given if isinstance(given, Iterator) else loader,
        accumulate=accumulate,
        shard=shard,
        batch_weight=job.batch_weight,
    )


def warn_if_miscounted(job: Pass, first: WeightedBatch[object]) -> None:
    """Unless a DataLoader has counted them, the first tensor's length is taken for the samples."""
    is_counted = isinstance(job.loader, DataLoader) and job.loader.batch_sampler is not None
    if job.batch_weight or is_counted or first.indices is not None:
        return
    arrays = [each for each in leaves(first.batch) if isinstance(each, torch.Tensor | np.ndarray)]
    lengths = [len(each) for each in arrays if each.ndim]
    if len(lengths) > 1 and lengths[0] == first.samples and first.samples not in lengths[1:]:
        warn(
            f"The first batch is weighted as {first.samples} samples, by the length of its first "
            f"tensor, but its other tensors have the lengths {short_repr(lengths[1:])}. Pass a "
            "batch_weight that returns the number of items that the loss averages over."
        )


def no_batches(role: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The {role} gave no batches, or only batches of weight 0. Check its data set and "
        "drop_last. A generator is exhausted after one epoch, so pass a function that returns a "
        "new one."
    )


@attrs.frozen
class _Output:
    """What a step returned for one batch, on the host."""

    #: The batch's number on its rank, and the rank.
    place: tuple[int, int]
    value: Any  # Any: as the step made it.
    samples: int
    indices: Sequence[object] | None


class Evaluator:
    """Runs a step over a loader in eval mode, and leaves no trace on the training around it."""

    def __init__(self, run: ModelRun, job: Pass, shard: bool | None, limit: int | None = None):
        self._worker, self._job, self._limit = run.worker, job, limit
        self._loader = prepare(run.worker, job, shard)
        #: Whether the ranks meet inside the step, so that each must run it for every batch.
        self._is_collective = run.is_sharded

    def evaluate(self, model: nn.Module, prefix: str = "") -> dict[str, float]:
        means, compute = Means(self._worker), self._job.compute_metrics
        rows = []
        with self._running(model) as steps:
            for at, each, output in steps:
                if at == 0:
                    warn_if_miscounted(self._job, each)
                means.add(means_of(output, has_rows=compute is not None), each.size)
                if compute is not None:
                    rows.append(self._on_host(at, each, rows_of(output)))
        figures = means.over_ranks()
        if compute is not None:
            figures |= _checked_figures(compute(self._joined_rows(rows)), figures)
        if not figures:
            raise no_batches("loader for evaluation")
        return {f"{prefix}{name}": value for name, value in figures.items()}

    def predict(self, model: nn.Module) -> object:
        with self._running(model) as steps:
            outputs = [self._on_host(at, each, output) for at, each, output in steps]
        if self._loader.indices is None and _is_shuffled(loader := self._job.loader):
            warn(
                "torchbay cannot tell which samples are in the batches of the "
                f"{type(loader).__name__}, so predictions are in the loader's order, not the data "
                "set's. Turn its shuffling off."
            )
        outputs = self._gathered(outputs, "prediction")
        return _joined(outputs, _data_set_order(outputs))

    @contextlib.contextmanager
    def _running(
        self, model: nn.Module
    ) -> Iterator[Iterator[tuple[int, WeightedBatch[object], object]]]:
        self._loader.set_epoch(0)
        # no_grad, because inference_mode fails on some devices.
        with (
            in_eval_mode(model),
            torch.no_grad(),
            self._worker.fork_random(),
            contextlib.closing(weighted_batches(self._loader)) as batches,
        ):
            yield self._steps(model, itertools.islice(batches, self._limit))

    def _steps(
        self, model: nn.Module, batches: Iterator[WeightedBatch[object]]
    ) -> Iterator[tuple[int, WeightedBatch[object], object]]:
        """The number, the batch and the step's output, for each batch that is not a filler."""
        worker, step = self._worker, self._job.step
        for at, each in enumerate(batches):
            # The step may update a metric object, which would count a repeated batch again.
            if not (each.samples or self._is_collective):
                continue
            is_watched = at == 0 and worker.world_size > 1
            before = _count_collectives() if is_watched else 0
            with worker.autocast():
                output = step(model, each.batch)
            if is_watched:
                self._is_collective |= before is None or _count_collectives() != before
            if each.samples:
                yield at, each, output

    def _on_host(self, at: int, each: WeightedBatch[object], value: object) -> _Output:
        return _Output((at, self._worker.rank), _TO_HOST(value), each.samples, each.indices)

    def _gathered(self, own: list[_Output], role: str) -> list[_Output]:
        gathered = itertools.chain.from_iterable(self._worker.all_gather(own))
        if not (outputs := sorted(gathered, key=operator.attrgetter("place"))):
            raise no_batches(f"loader for {role}")
        return outputs

    def _joined_rows(self, own: list[_Output]) -> object:
        """Sorted only if every entry can be: a row for each token must stay beside its sample's."""
        outputs = self._gathered(own, "evaluation")
        is_sortable = all(
            len(rows) == each.samples for each in outputs for rows in each.value.values()
        )
        return _joined(outputs, _data_set_order(outputs) if is_sortable else None)


def _joined(outputs: Sequence[_Output], order: Sequence[int] | None) -> object:
    return join_outputs([each.value for each in outputs], [each.samples for each in outputs], order)


def _checked_figures(found: object, means: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(found, Mapping):
        raise ContractError(
            f"compute_metrics returned {short_repr(found)}, but it must return names and numbers, "
            "as in {'f1': 0.9}."
        )
    if taken := [name for name in found if name in means]:
        raise ContractError(
            f"compute_metrics returned {short_repr(taken)}, which the step function returns too. "
            "Give one of them another name."
        )
    return {name: as_float(name, value) for name, value in found.items()}


def _is_shuffled(loader: object) -> bool:
    if not is_indexed(loader):
        return False
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle or sampler.num_replicas > 1
    return not isinstance(sampler, SequentialSampler)


def _data_set_order(outputs: Sequence[_Output]) -> list[int] | None:
    """Where each row has to come from; ``None`` if the order is right or cannot be known."""
    indices = [index for each in outputs for index in each.indices or [None]]
    numbers = [operator.index(each) for each in indices if isinstance(each, SupportsIndex)]
    if len(numbers) < len(indices) or numbers == sorted(numbers):
        return None
    return sorted(range(len(numbers)), key=numbers.__getitem__)


def _count_collectives() -> int | None:
    """How many this rank has made, in all of torch's groups; ``None`` if they do not say."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        # torch has no public way to ask. Its own debugging tools read these.
        groups = dist.distributed_c10d._world.pg_map  # noqa: SLF001
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]  # noqa: SLF001
    except (AttributeError, RuntimeError):
        return None
