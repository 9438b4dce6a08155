"""Running an evaluation step where some ranks have a filler, which no metric may count."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from torchbay.data.sharding import Share
from torchbay.distributed.collectives import CommonRefusal
from torchbay.distributed.groups import running_alone
from torchbay.engine.worker import Worker
from torchbay.trainer.options import Step

_LONE_STEP = "With fewer batches than ranks, the step function"


class _ForwardsDone(BaseException):
    """Leaves a filler's step before it can update a metric. A step's own handlers let it pass."""


class RankSteps:
    """A rank skips the step for a filler, unless the others need it in their collective calls."""

    def __init__(self, worker: Worker, step: Step, *, is_sharded: bool) -> None:
        self._worker, self._step, self._is_sharded = worker, step, is_sharded
        #: Whether the step makes collective calls besides those of a sharded model's forward.
        self._is_collective: bool | None = None if worker.world_size > 1 else False

    def run(self, model: nn.Module, each: Share[object], *, is_repeatable: bool) -> object:
        has_fillers, output = not all(each.samples_by_rank), None
        with contextlib.ExitStack() as contexts:
            if has_fillers and self._is_collective and not is_repeatable:
                raise CommonRefusal(
                    "The step function makes collective calls, so a rank that has run out of "
                    "batches would have to count one twice. Return a row for each sample and use "
                    "compute_metrics, or pass drop_last=True."
                )
            if has_fillers and not self._is_collective and self._is_sharded:
                contexts.enter_context(self._forwards_only(model, is_filler=not each.samples))
            elif not (each.samples or self._is_collective):
                return None
            elif self._is_collective is None and has_fillers:  # They had to guess, and skip it.
                contexts.enter_context(running_alone(_LONE_STEP))
            elif self._is_collective is None:
                contexts.enter_context(self._watching(model))
            with self._worker.autocast():
                output = self._step(model, each.batch)
        return output

    @contextlib.contextmanager
    def _watching(self, model: nn.Module) -> Iterator[None]:
        counts = [count_collectives()]
        with contextlib.ExitStack() as hooks:
            if self._is_sharded:

                def note(*_: object) -> None:
                    counts.append(count_collectives())

                hooks.enter_context(model.register_forward_pre_hook(note, prepend=True))
                hooks.enter_context(model.register_forward_hook(note))
            yield
        counts.append(count_collectives())
        # Counts come in pairs, each around a stretch outside the model.
        self._is_collective = None in counts or counts[::2] != counts[1::2]

    @contextlib.contextmanager
    def _forwards_only(self, model: nn.Module, *, is_filler: bool) -> Iterator[None]:
        """After each forward pass, a filler's rank hears whether the others run one more."""
        gather, calls, alone = self._worker.all_gather, 0, contextlib.ExitStack()

        def before(*_: object) -> None:
            nonlocal calls
            alone.close()
            if calls and not is_filler:
                gather(True)
            calls += 1

        def after(*_: object) -> None:
            if is_filler and not any(gather(False)):
                raise _ForwardsDone
            if self._is_collective is None:  # A call of the step's would pair up with that one.
                alone.enter_context(running_alone(_LONE_STEP))

        with (
            contextlib.suppress(_ForwardsDone),
            model.register_forward_pre_hook(before, prepend=True),
            model.register_forward_hook(after),
        ):
            with alone:
                yield
            if calls:
                gather(False)


def count_collectives() -> int | None:
    """How many this rank has made, in all of torch's groups; ``None`` if they do not say."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        # torch has no public way to ask. Its own debugging tools read these.
        groups = dist.distributed_c10d._world.pg_map  # noqa: SLF001
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]  # noqa: SLF001
    except (AttributeError, RuntimeError):
        return None
