"""Each collective of ``torch.distributed`` on device tensors, with each reduction and root."""

import functools
import pickle
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from torchbay.engine.worker import Worker
from torchbay.errors import WorkerError
from torchbay.testing.checks.distributed import process_per_device
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison.differences import measure, type_name
from torchbay.testing.report import CheckFailedError, NotApplicableError

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda rows: rows.sum(0),
    "MIN": lambda rows: rows.amin(0),
    "MAX": lambda rows: rows.amax(0),
    "PRODUCT": lambda rows: rows.prod(0),
    "AVG": lambda rows: rows.mean(0),
}
_NEEDED_REDUCTIONS = ("SUM", "MIN", "MAX")
_REFUSAL = re.compile(r"not (support|implement)|unsupported|no backend|cannot use", re.IGNORECASE)
_PART = 1031
#: Over 25 MiB of float32, the size of DDP's buckets. Libraries cut such messages into chunks.
_BUCKET_PARTS = 6400
_MOST_SECONDS_AHEAD = 20


@attrs.define
class _Rank:
    """One rank's side of a collective in one type. It notes problems, so as to stay in step."""

    worker: Worker
    dtype: torch.dtype
    problems: list[str]
    absent: list[str]

    @property
    def rows(self) -> Tensor:
        """Each rank's values: small multiples of one number, so that their sums are exact."""
        size, generator = self.worker.world_size, torch.Generator().manual_seed(0)
        rows = torch.randint(-3, 4, (size, size * _PART), generator=generator)
        if self.dtype == torch.float32:  # Values that a detour through a half type would change.
            return rows.double() * (1 + 2**-12)
        # Integers that a detour through floats would change.
        return rows.double() if self.dtype.is_floating_point else rows + 2**40

    def there(self, values: Tensor) -> Tensor:
        return values.to(self.dtype, copy=True).to(self.worker.device)

    def own(self) -> Tensor:
        return self.there(self.rows[self.worker.rank])

    def blanks(self, length: int) -> list[Tensor]:
        return [self.there(torch.full([length], 9)) for _ in self.rows]

    def part(self, values: Tensor) -> Tensor:
        return values.chunk(self.worker.world_size, -1)[self.worker.rank]

    def reductions(self) -> Sequence[str]:
        return list(_REDUCTIONS) if self.dtype == torch.float32 else _NEEDED_REDUCTIONS

    def reduce(self, name: str, collective: Callable[..., object]) -> bool:
        """Whether it ran."""
        try:
            collective(op=getattr(dist.ReduceOp, name))
        except RuntimeError as error:
            if name in _NEEDED_REDUCTIONS or not _is_refusal(error):
                raise
            self.absent.append(name)
            return False
        return True

    def expect(self, found: Tensor | list[Tensor], wanted: Tensor, call: str) -> None:
        host = (
            torch.stack([each.cpu() for each in found]) if isinstance(found, list) else found.cpu()
        )
        if gap := measure(host, wanted, 1e-6):
            where = f"on rank {self.worker.rank}, the {type_name(self.dtype)} result of {call}"
            self.problems.append(f"{where} {gap.detail}")


def _all_reduce(rank: _Rank) -> None:
    for name in rank.reductions():
        if rank.reduce(name, functools.partial(dist.all_reduce, own := rank.own())):
            rank.expect(own, _REDUCTIONS[name](rank.rows), f"all_reduce({name})")
    dist.all_reduce(own := rank.own(), async_op=True).wait()
    rank.expect(own, rank.rows.sum(0), "all_reduce(SUM, async_op=True)")
    if rank.dtype == torch.float32:
        rows = rank.rows[:, :_PART].float()
        dist.all_reduce(own := rank.there(rows[rank.worker.rank].repeat(_BUCKET_PARTS)))
        rank.expect(own, rows.sum(0).repeat(_BUCKET_PARTS), "all_reduce(SUM) of 25 MiB")


def _broadcast(rank: _Rank) -> None:
    for root, row in enumerate(rank.rows):
        dist.broadcast(own := rank.own(), root)
        rank.expect(own, row, f"broadcast(src={root})")


def _all_gather(rank: _Rank) -> None:
    dist.all_gather(found := rank.blanks(rank.rows.size(1)), rank.own())
    rank.expect(found, rank.rows, "all_gather")


def _barrier(rank: _Rank) -> None:
    if rank.dtype != torch.float32:
        return
    for late in range(rank.worker.world_size):
        time.sleep(0.2 * (rank.worker.rank == late))
        arrived = time.time()
        dist.barrier()
        if time.time() < max(rank.worker.all_gather(arrived)):
            rank.problems.append(f"rank {rank.worker.rank} left before rank {late} had arrived")


def _all_gather_into_tensor(rank: _Rank) -> None:
    found = rank.there(torch.zeros(rank.rows.numel()))
    _renamed("all_gather_single", "all_gather_into_tensor")(found, rank.own())
    rank.expect(found, rank.rows.flatten(), "all_gather_into_tensor")


def _reduce_scatter(rank: _Rank) -> None:
    collective = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
    for name in rank.reductions():
        found = rank.blanks(_PART)[0]
        if rank.reduce(name, functools.partial(collective, found, rank.own())):
            rank.expect(found, rank.part(_REDUCTIONS[name](rank.rows)), f"reduce_scatter({name})")


def _reduce(rank: _Rank) -> None:
    for root in range(rank.worker.world_size):
        for name in rank.reductions():
            has_run = rank.reduce(name, functools.partial(dist.reduce, own := rank.own(), root))
            if has_run and rank.worker.rank == root:
                rank.expect(own, _REDUCTIONS[name](rank.rows), f"reduce({name}, dst={root})")


def _gather(rank: _Rank) -> None:
    for root in range(rank.worker.world_size):
        found = rank.blanks(rank.rows.size(1)) if rank.worker.rank == root else None
        dist.gather(rank.own(), found, root)
        if found:
            rank.expect(found, rank.rows, f"gather(dst={root})")


def _scatter(rank: _Rank) -> None:
    for root, row in enumerate(rank.rows):
        parts = [rank.there(each) for each in row.split(_PART)]
        dist.scatter(
            found := rank.blanks(_PART)[0], parts if rank.worker.rank == root else None, root
        )
        rank.expect(found, rank.part(row), f"scatter(src={root})")


def _all_to_all(rank: _Rank) -> None:
    dist.all_to_all_single(found := rank.blanks(rank.rows.size(1))[0], rank.own())
    rank.expect(found, rank.part(rank.rows).flatten(), "all_to_all_single")


@attrs.frozen
class _Collective:
    run: Callable[[_Rank], None]
    #: What cannot run without it. ``None`` for one that every backend needs.
    needed_by: str | None = None


COLLECTIVES = {
    "all_reduce": _Collective(_all_reduce),
    "broadcast": _Collective(_broadcast),
    "all_gather": _Collective(_all_gather),
    "barrier": _Collective(_barrier),
    "all_gather_into_tensor": _Collective(_all_gather_into_tensor, "FSDP and DeepSpeed"),
    "reduce_scatter": _Collective(_reduce_scatter, "FSDP and DeepSpeed's stage 3"),
    "reduce_to_root": _Collective(_reduce, "some of DeepSpeed's settings"),
    "gather_to_root": _Collective(_gather, "torch.distributed.checkpoint on this group"),
    "scatter_from_root": _Collective(_scatter, "distribute_tensor"),
    "all_to_all": _Collective(_all_to_all, "expert and sequence parallelism"),
}


@attrs.frozen
class _Finding:
    problems: list[str]
    #: The reductions that the backend lacks, or ``None`` if it lacks the collective.
    absent: list[str] | None


def check(name: str, subject: Subject) -> str:
    """Starting processes is slow, so one launch also runs the collectives still to come."""
    engine = process_per_device(subject)
    if not _path(subject.folder, name).exists():
        names = list(COLLECTIVES)
        later = [
            each
            for each in names[names.index(name) + 1 :]
            if not _path(subject.folder, each).exists()
        ]
        seconds = min(subject.timeout / 4, _MOST_SECONDS_AHEAD)
        dtypes = [*subject.dtypes(), torch.int64]
        try:
            engine.spawn(_run_rank, [name, *later], dtypes, subject.folder, seconds)
        except WorkerError:
            # If a later one is the cause, its own check launches again and reports it.
            if not _path(subject.folder, name).exists():
                raise
    findings: list[_Finding] = pickle.loads(_path(subject.folder, name).read_bytes())
    if problems := [problem for each in findings for problem in each.problems]:
        raise CheckFailedError(problems[0])
    if (absent := findings[0].absent) is None:
        raise NotApplicableError(f"not supported, which rules out {COLLECTIVES[name].needed_by}")
    lacks = f"; it lacks {', '.join(dict.fromkeys(absent))}" if absent else ""
    return f"correct on {len(findings)} ranks{lacks}"


def _run_rank(
    worker: Worker, names: list[str], dtypes: list[torch.dtype], folder: Path, seconds: float
) -> None:
    for name in names:
        problems: list[str] = []
        absent: list[str] = []
        finding = _Finding(problems, absent)
        try:
            for dtype in dtypes:
                COLLECTIVES[name].run(_Rank(worker, dtype, problems, absent))
        except RuntimeError as error:
            if not (COLLECTIVES[name].needed_by and _is_refusal(error)):
                raise
            finding = _Finding(problems, None)
        findings = worker.all_gather(finding)
        if worker.is_main:
            _path(folder, name).write_bytes(pickle.dumps(findings))
        worker.barrier()
        # A later collective that hangs must not use up the time of this check.
        signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)


def _renamed(name: str, earlier_name: str) -> Callable[..., object]:
    collective: Callable[..., object] = getattr(dist, name if hasattr(dist, name) else earlier_name)
    return collective


def _is_refusal(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.findings"
