"""The process group: a card for each rank, and each collective with each reduction and root.

Each runs in every claimed type and in int64. ``PRODUCT`` and ``AVG`` are optional, and are tried
only in float32.
"""

import functools
import os
import pickle
import re
import signal
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from torchbay.accelerators.device_modules import function
from torchbay.distributed.groups import HOST
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.launch.processes import ProcessInUseError
from torchbay.testing.checks.distributed import process_per_device
from torchbay.testing.checks.outcomes import (
    CheckFailedError,
    Fault,
    FaultsError,
    NotApplicableError,
    expect,
)
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison.differences import measure, type_name

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda rows: rows.sum(0),
    "MIN": lambda rows: rows.amin(0),
    "MAX": lambda rows: rows.amax(0),
    "PRODUCT": lambda rows: rows.prod(0),
    "AVG": lambda rows: rows.mean(0),
}
_NEEDED_REDUCTIONS = ("SUM", "MIN", "MAX")
_REFUSAL = re.compile(r"not (support|implement)|unsupported|no backend|cannot use", re.IGNORECASE)
_GROUP = "process_group"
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


@attrs.frozen
class _Card:
    """All that can tell a rank's card from another's."""

    device: torch.device
    current: object
    #: Some backends show each process one card, under one name.
    environment: dict[str, int]
    distributed_backend: str | None


def process_group(subject: Subject) -> str:
    try:
        cards: list[_Card] = _findings(_GROUP, subject)
    except ProcessInUseError:
        raise
    except MisconfigurationException as refusal:
        raise FaultsError([Fault(None, str(refusal), kind="missing")]) from refusal
    name = cards[0].distributed_backend
    staged = ", which stages each collective through the CPU" * (name == HOST)
    return f"{len(cards)} ranks are joined by the distributed backend {name!r}{staged}"


def distinct_cards(subject: Subject) -> str:
    if subject.device_type() == "cpu":
        raise NotApplicableError("its devices are the CPU")
    cards: list[_Card] = _findings(_GROUP, subject)
    for rank, card in enumerate(cards):
        expect(
            card.current is None or card.device.index in (None, card.current),
            f"rank {rank} is on {card.device}, but its current device is {card.current}",
        )
    # A variable that only some ranks have comes from how they were started.
    names = [each for each in cards[0].environment if all(each in c.environment for c in cards)]
    places = {(each.device, *map(each.environment.get, names)) for each in cards}
    shown = ", ".join(str(each.device) for each in cards)
    expect(len(places) == len(cards), f"the ranks share a device: their tensors are on {shown}")
    return f"the ranks are on {shown}"


def check(name: str, subject: Subject) -> str:
    findings: list[_Finding] = _findings(name, subject)
    if problems := [problem for each in findings for problem in each.problems]:
        raise CheckFailedError(problems[0])
    if (absent := findings[0].absent) is None:
        raise NotApplicableError(f"not supported, which rules out {COLLECTIVES[name].needed_by}")
    lacks = f"; it lacks {', '.join(dict.fromkeys(absent))}" if absent else ""
    return f"correct on {len(findings)} ranks{lacks}"


def is_settled(check: str, folder: Path) -> bool:
    """Whether a launch has got past this check, so that what ended it was a later one's fault."""
    return _path(folder, _GROUP if check == "distinct_cards" else check).exists()


# Any: the cards for the group, and a finding for a collective.
def _findings(name: str, subject: Subject) -> list[Any]:
    """Each rank's. Starting processes is slow, so one launch also runs what is still to come."""
    engine = process_per_device(subject)
    if not is_settled(name, subject.folder):
        names = [_GROUP, *COLLECTIVES]
        due = [each for each in names[names.index(name) :] if not is_settled(each, subject.folder)]
        seconds = min(subject.timeout / 4, _MOST_SECONDS_AHEAD)
        try:
            engine.spawn(_run_rank, due, [*subject.dtypes(), torch.int64], subject.folder, seconds)
        except Exception:
            # If a later one is the cause, its own check launches again and reports it.
            if not is_settled(name, subject.folder):
                raise
    findings: list[Any] = pickle.loads(_path(subject.folder, name).read_bytes())
    return findings


def _run_rank(
    worker: Worker, names: list[str], dtypes: list[torch.dtype], folder: Path, seconds: float
) -> None:
    for name in names:
        finding = _card(worker) if name == _GROUP else _try(COLLECTIVES[name], worker, dtypes)
        findings = worker.all_gather(finding)
        if worker.is_main:
            _path(folder, name).write_bytes(pickle.dumps(findings))
        worker.barrier()
        # A later collective that hangs must not use up the time of this check. Rank 0 may be the
        # caller's own process, and hears of the others' end.
        if not worker.is_main:
            signal.setitimer(signal.ITIMER_REAL, 0 if name == names[-1] else seconds)


def _card(worker: Worker) -> _Card:
    device = torch.ones(1).to(worker.device).device
    current = ask() if (ask := function(device.type, "current_device")) else None
    environment = {
        name: zlib.crc32(os.fsencode(value))  # The values may be secrets, and this goes to a file.
        for name, value in os.environ.items()
        if not name.endswith("RANK")
    }
    return _Card(device, current, environment, worker.distributed_backend)


def _try(collective: _Collective, worker: Worker, dtypes: list[torch.dtype]) -> _Finding:
    problems: list[str] = []
    absent: list[str] = []
    try:
        for dtype in dtypes:
            collective.run(_Rank(worker, dtype, problems, absent))
    except RuntimeError as error:
        if not (collective.needed_by and _is_refusal(error)):
            raise
        return _Finding(problems, None)
    return _Finding(problems, absent)


def _renamed(name: str, earlier_name: str) -> Callable[..., object]:
    collective: Callable[..., object] = getattr(dist, name if hasattr(dist, name) else earlier_name)
    return collective


def _is_refusal(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.findings"
