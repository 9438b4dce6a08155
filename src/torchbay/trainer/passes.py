"""One pass over a loader without training: evaluation and prediction."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import attrs
import torch
from torch import nn
from torch.utils.data import DistributedSampler, SequentialSampler

from torchbay.core.messages import short_repr
from torchbay.data.batches import mover
from torchbay.data.dataloaders import is_indexed
from torchbay.data.joining import join_outputs
from torchbay.data.loader import Doubts, PreparedLoader, loader_of, look_ahead, outline_of, shares
from torchbay.data.position import Outline
from torchbay.data.sharding import Share
from torchbay.distributed.collectives import CommonRefusal, as_float
from torchbay.engine.worker import Worker
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.trainer.metrics import Means, means_of, rows_of
from torchbay.trainer.modes import in_eval_mode
from torchbay.trainer.rank_steps import RankSteps, count_collectives
from torchbay.trainer.running import ModelRun
from torchbay.trainer.settings import Pass, Settings, named_passes

#: The rows and the scalars of a batch of one sample, and its size. Any: as the step made them.
_Lone: TypeAlias = tuple[dict[str, Any], dict[str, Any], float]
_TO_HOST = mover(torch.device("cpu"))


def prepare(
    worker: Worker, job: Pass, shard: bool | None, accumulate: int = 1
) -> PreparedLoader[object]:
    return worker.prepare_loader(
        job.loader, accumulate=accumulate, shard=shard, batch_weight=job.batch_weight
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
        self.loader = prepare(run.worker, job, shard)
        self._steps = RankSteps(run.worker, job.step, is_sharded=run.is_sharded)
        #: The samples that all ranks had in the latest pass.
        self.samples: int | None = None

    def evaluate(self, model: nn.Module, prefix: str = "") -> dict[str, float]:
        means, compute = Means(self._worker), self._job.compute_metrics
        rows: list[_Output] = []
        lone: list[_Lone] = []
        with self._running(model, "refuse" if compute is None else "note") as steps:
            for at, each, output in steps:
                scalars = means_of(output, has_rows=compute is not None)
                if scalars and each.doubt:
                    raise MisconfigurationException(each.doubt)
                if compute is not None:
                    rows.append(self._on_host(at, each, rows_of(output)))
                if compute is not None and each.samples == 1:
                    lone.append((rows[-1].value, _TO_HOST(dict(scalars)), each.size))
                else:
                    means.add(scalars, each.size)
        if compute is not None:
            self._unsqueeze(lone, rows, means)
        figures = means.over_ranks()
        if compute is not None:
            joined, before = self._joined_rows(rows), count_collectives()
            figures |= _checked_figures(compute(joined), figures)
            if self._worker.world_size > 1 and count_collectives() != before:
                raise CommonRefusal(
                    "compute_metrics made a collective call, but each rank already has the rows of "
                    "all, so they would count several times. Use a torchmetrics function, or pass "
                    "sync_on_compute=False to the metric."
                )
        if not figures:
            raise no_batches("loader for evaluation")
        return {f"{prefix}{name}": value for name, value in figures.items()}

    def predict(self, model: nn.Module) -> object:
        outputs = []
        with self._running(model, "ignore") as steps:
            for at, each, output in steps:
                if each.indices is None and _is_shuffled(loader := loader_of(self.loader)):
                    raise MisconfigurationException(
                        "torchbay cannot tell which samples are in the batches of the "
                        f"{type(loader).__name__}, so it cannot put the predictions in the order "
                        "of the data set. Turn its shuffling off."
                    )
                outputs.append(self._on_host(at, each, output))
        outputs = self._gathered(outputs, "prediction")
        return _joined(outputs, _data_set_order(outputs))

    @contextlib.contextmanager
    def _running(
        self, model: nn.Module, doubts: Doubts
    ) -> Iterator[Iterator[tuple[int, Share[object], object]]]:
        """The number, the batch and the step's output, for each batch that is not a filler."""

        def steps(batches: Iterator[Share[object]]) -> Iterator[tuple[int, Share[object], object]]:
            total = 0
            for at, each in enumerate(itertools.islice(batches, self._limit)):
                output = self._steps.run(model, each, is_repeatable=is_repeatable)
                total += each.global_samples
                if each.samples:
                    yield at, each, output
            self.samples = total

        self.loader.set_epoch(0)
        # These take their figures from what the step returns, and a filler's is dropped.
        is_repeatable = doubts != "refuse"
        # no_grad, because inference_mode fails on some devices.
        with (
            in_eval_mode(model),
            torch.no_grad(),
            self._worker.fork_random(),
            contextlib.closing(shares(self.loader, doubts)) as batches,
        ):
            yield steps(batches)

    def _unsqueeze(self, lone: list[_Lone], rows: list[_Output], means: Means) -> None:
        """A batch of one sample may have lost a dimension to ``squeeze``. The others show that."""
        larger = [each.value for each in rows if each.samples > 1]
        own = {name: getattr(value, "ndim", None) for row in larger for name, value in row.items()}
        found = self._worker.all_gather((own, bool(larger)))
        dimensions = {name: n for theirs, _ in found for name, n in theirs.items()}
        for row, scalars, size in lone:
            if not any(has_larger for _, has_larger in found):  # A scalar may be meant either way.
                row.update({name: torch.as_tensor(each)[None] for name, each in scalars.items()})
            row.update({name: scalars.pop(name) for name in dimensions.keys() & scalars.keys()})
            for name, value in row.items():
                if name in dimensions and not isinstance(value, list | tuple):
                    is_squeezed = getattr(value, "ndim", 0) + 1 == dimensions[name]
                    row[name] = (
                        value[None] if is_squeezed else value if dimensions[name] else [value]
                    )
            means.add(scalars, size)

    def _on_host(self, at: int, each: Share[object], value: object) -> _Output:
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


class Validation:
    """A fit's validation loaders."""

    def __init__(self, run: ModelRun, job: Pass, settings: Settings) -> None:
        self._worker = run.worker
        self._outlines: dict[str, Outline] = {}
        self._evaluators = {
            prefix: Evaluator(run, each, settings.val_shard, settings.limit_val_batches)
            for prefix, each in named_passes(job).items()
        }

    @property
    def has_run(self) -> bool:
        return all(each.samples is not None for each in self._evaluators.values())

    def look_ahead(self) -> None:
        """Open the loaders before training, so that what is wrong with them shows now."""
        with self._worker.fork_random():
            for each in self._evaluators.values():
                look_ahead(each.loader)

    def run(self, model: nn.Module) -> dict[str, float]:
        found = (each.evaluate(model, prefix) for prefix, each in self._evaluators.items())
        return {name: value for figures in found for name, value in figures.items()}

    # Any, in both: this is what a checkpoint holds.
    def data(self) -> dict[str, dict[str, Any]]:
        """Enough of each loader to notice that it has changed. The loaders have been opened."""
        if not self._outlines:  # Once, because it loads samples.
            own = {name: outline_of(each.loader) for name, each in self._evaluators.items()}
            self._outlines = self._worker.broadcast(own)
        return {
            name: {"outline": attrs.asdict(self._outlines[name]), "samples": each.samples}
            for name, each in self._evaluators.items()
        }

    def changes_from(self, saved: Mapping[str, Mapping[str, Any]]) -> dict[str, str | None]:
        """How each loader has changed, under the prefix of its metrics."""
        return {name: _change(saved.get(name), now) for name, now in self.data().items()}


def _change(before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> str | None:
    if not before:
        return None
    if change := Outline(**before["outline"]).change_to(Outline(**now["outline"])):
        return change
    if now["samples"] not in (None, before["samples"]):
        return f"it gave {before['samples']} samples, and now gives {now['samples']}"
    return None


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
