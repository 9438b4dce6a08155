"""One pass over a loader without training: evaluation and prediction."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import attrs
import torch
from torch import nn
from torch.utils.data import DistributedSampler, SequentialSampler

from torchbay.core.messages import short_repr
from torchbay.data.batches import mover
from torchbay.data.dataloaders import is_indexed
from torchbay.data.joining import join_outputs
from torchbay.data.loader import Doubts, loader_of, outline_of, shares
from torchbay.data.position import Outline
from torchbay.data.sharding import Share
from torchbay.data.weights import BatchWeight
from torchbay.distributed.collectives import CommonRefusal, as_float
from torchbay.errors import ContractError, MisconfigurationException
from torchbay.trainer.metrics import Means, means_of, rows_of
from torchbay.trainer.modes import keeping_modes
from torchbay.trainer.options import ComputeMetrics, Loader, Step
from torchbay.trainer.rank_steps import RankSteps, count_collectives
from torchbay.trainer.running import ModelRun

#: The rows and the scalars of a batch of one sample, and its size. Any: as the step made them.
_Lone: TypeAlias = tuple[dict[str, Any], dict[str, Any], float]
_TO_HOST = mover(torch.device("cpu"))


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

    def __init__(
        self,
        run: ModelRun,
        loader: Loader,
        step: Step,
        shard: bool | None,
        batch_weight: BatchWeight | None,
        compute_metrics: ComputeMetrics | None,
        limit: int | None = None,
    ) -> None:
        self._worker, self.compute_metrics, self._limit = run.worker, compute_metrics, limit
        self.loader = run.worker.prepare_loader(loader, shard=shard, batch_weight=batch_weight)
        self._steps = RankSteps(run.worker, step, is_sharded=run.is_sharded)
        self._outline: Outline | None = None
        #: The samples that all ranks had in the latest pass.
        self.samples: int | None = None

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        means, compute = Means(self._worker), self.compute_metrics
        rows: list[_Output] = []
        lone: list[_Lone] = []

        def take(at: int, each: Share[object], output: object) -> None:
            scalars = means_of(output, has_rows=compute is not None)
            if scalars and each.doubt:
                raise MisconfigurationException(each.doubt)
            if compute is not None:
                rows.append(self._on_host(at, each, rows_of(output)))
            if compute is not None and each.samples == 1:
                lone.append((rows[-1].value, _TO_HOST(dict(scalars)), each.size))
            else:
                means.add(scalars, each.size)

        self._run(model, "refuse" if compute is None else "note", take)
        if compute is not None:
            self._unsqueeze(lone, rows, means)
        figures = means.over_ranks()
        if compute is not None:
            figures |= self._computed(compute, self._gathered(rows, "evaluation"), figures)
        if not figures:
            raise no_batches("loader for evaluation")
        return figures

    def predict(self, model: nn.Module) -> object:
        own = []

        def take(at: int, each: Share[object], output: object) -> None:
            if each.indices is None and _is_shuffled(loader := loader_of(self.loader)):
                raise MisconfigurationException(
                    "torchbay cannot tell which samples are in the batches of the "
                    f"{type(loader).__name__}, so it cannot put the predictions in the order of "
                    "the data set. Turn its shuffling off."
                )
            own.append(self._on_host(at, each, output))

        self._run(model, "ignore", take)
        return _joined(self._gathered(own, "prediction"), is_sortable=True)

    # Any, in both: this is what a checkpoint holds.
    def data(self) -> dict[str, Any]:
        """Enough of the loader, which has been opened, to notice that it has changed."""
        if self._outline is None:  # Once, because it loads samples.
            own = outline_of(self.loader)
            if own.content and not self._limit and _is_shuffled(loader_of(self.loader)):
                own = attrs.evolve(own, digest=None)  # Another seed gives only another order.
            self._outline = self._worker.broadcast(own)
        return {"outline": attrs.asdict(self._outline), "samples": self.samples}

    def change_from(self, saved: Mapping[str, Any]) -> str | None:
        if change := Outline(**saved["outline"]).change_to(Outline(**self.data()["outline"])):
            return change
        if self.samples not in (None, saved["samples"]):
            return f"it gave {saved['samples']} samples, and now gives {self.samples}"
        return None

    def _run(
        self, model: nn.Module, doubts: Doubts, take: Callable[[int, Share[object], object], None]
    ) -> None:
        """Give `take` the number, the batch and the step's output, for all but fillers."""
        self.loader.set_epoch(0)
        total = 0
        # no_grad, because inference_mode fails on some devices.
        with (
            keeping_modes(model.modules()),
            torch.no_grad(),
            self._worker.fork_random(),
            contextlib.closing(shares(self.loader, doubts)) as batches,
        ):
            model.eval()
            for at, each in enumerate(itertools.islice(batches, self._limit)):
                # Rows come from what the step returns, and a filler's are dropped.
                output = self._steps.run(model, each, is_repeatable=doubts != "refuse")
                total += each.global_samples
                if each.samples:
                    take(at, each, output)
        self.samples = total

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

    def _computed(
        self, compute: ComputeMetrics, outputs: list[_Output], means: Mapping[str, float]
    ) -> dict[str, float]:
        # Sorted only if every entry can be: a row for each token must stay beside its sample's.
        is_sortable = all(len(x) == each.samples for each in outputs for x in each.value.values())
        rows, before = _joined(outputs, is_sortable=is_sortable), count_collectives()
        found: object = compute(rows)
        if self._worker.world_size > 1 and count_collectives() != before:
            raise CommonRefusal(
                "compute_metrics made a collective call, but each rank already has the rows of "
                "all, so they would count several times. Use a torchmetrics function, or pass "
                "sync_on_compute=False to the metric."
            )
        if not isinstance(found, Mapping) or found.keys() & means.keys():
            raise ContractError(
                f"compute_metrics returned {short_repr(found)}, but it must return names and "
                "numbers, as in {'f1': 0.9}, and no name that the step function returns too."
            )
        return {name: as_float(name, value) for name, value in found.items()}


def _joined(outputs: Sequence[_Output], *, is_sortable: bool) -> object:
    """In the order of the data set, if that is known."""
    indices = [index for each in outputs for index in each.indices or [None]]
    numbers = [operator.index(each) for each in indices if isinstance(each, SupportsIndex)]
    order = None
    if is_sortable and len(numbers) == len(indices) and numbers != sorted(numbers):
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
    return join_outputs([each.value for each in outputs], [each.samples for each in outputs], order)


def _is_shuffled(loader: object) -> bool:
    if not is_indexed(loader):
        return False
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle or sampler.num_replicas > 1
    return not isinstance(sampler, SequentialSampler)
