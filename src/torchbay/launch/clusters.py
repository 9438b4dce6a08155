"""Jobs that another launcher has started, as their environment variables describe them."""

from __future__ import annotations

import os
import re
import zlib
from typing import ClassVar

import attrs
from typing_extensions import Self

from torchbay.errors import MisconfigurationException

#: Set in the ranks of a run that torchbay starts. Their ``RANK`` describes no job to join.
LOCAL_WORKER = "TORCHBAY_LOCAL_WORKER"

_LOOPBACK = "127.0.0.1"
# Below the ports that Linux hands out by itself.
_PORTS = range(15000, 29000)
_TASKS_PER_NODE = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?")
# The last three are MPICH's, MVAPICH's and JSM's.
_SIZES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
)
_TO_RUN_ALONE = "To run this process on its own, set RANK=0 and WORLD_SIZE=1."


@attrs.frozen(kw_only=True)
class Cluster:
    """This process's place in a job of several."""

    #: What started the job, and the option that sets the processes on each machine.
    launcher: ClassVar[str]
    count_option: ClassVar[str]

    rank: int
    size: int
    #: ``None`` where the launcher does not say.
    local_rank: int | None
    local_size: int | None
    #: Where rank 0 is, if that is known without ``MASTER_ADDR``.
    default_host: str | None = None
    #: The same in all processes of the job, and in no other job.
    job_id: str | None = None

    @classmethod
    def detect(cls) -> Self | None:
        """The job, if this launcher started this process."""
        raise NotImplementedError

    def address(self) -> tuple[str, int]:
        """The host and the port at which the ranks meet."""
        is_one_machine = self.local_size == self.size
        host = os.environ.get("MASTER_ADDR", "").strip()
        host = host or (_LOOPBACK if is_one_machine else self.default_host or "")
        port = _number("MASTER_PORT")
        if port is None and self.job_id:
            port = _PORTS[zlib.crc32(self.job_id.encode()) % len(_PORTS)]
        if not host or port is None or not 0 < port < 2**16:
            wanted = [] if host else ["MASTER_ADDR to the machine of rank 0"]
            wanted += [] if port and port < 2**16 else ["MASTER_PORT to a free port below 65536"]
            raise MisconfigurationException(
                f"{self.launcher} started {self.size} processes, but they cannot find each other. "
                f"In each of them, set {' and '.join(wanted)}. {_TO_RUN_ALONE}"
            )
        return host, port

    @classmethod
    def _read(cls, rank: str, size: str, local_rank: str, local_size: str) -> Self:
        """From the variables of those names, of which the last two may be absent."""
        names = [rank, local_rank, size, local_size]
        own, local, total, local_total = map(_number, names)
        if own is None or total is None or own >= total:
            raise _invalid_variables(names)
        if local_total is not None and not (local or 0) < local_total <= total:
            raise _invalid_variables(names)
        return cls(rank=own, size=total, local_rank=local, local_size=local_total)


class Torchrun(Cluster):
    launcher, count_option = "torchrun", "--nproc-per-node"

    @classmethod
    def detect(cls) -> Self | None:
        if not _has("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            return None
        if _has(LOCAL_WORKER) and not _has("TORCHELASTIC_RUN_ID"):
            return None
        return cls._read("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankVariables(Cluster):
    launcher, count_option = "The launcher that set WORLD_SIZE", "LOCAL_WORLD_SIZE"

    @classmethod
    def detect(cls) -> Self | None:
        if not _has("RANK", "WORLD_SIZE"):
            return None
        return cls._read("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class OpenMpi(Cluster):
    launcher, count_option = "mpirun", "-npernode"

    @classmethod
    def detect(cls) -> Self | None:
        names = [f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        if not _has(*names[:2]):
            return None
        return attrs.evolve(cls._read(*names), job_id=os.environ.get("PMIX_NAMESPACE"))


class Slurm(Cluster):
    launcher, count_option = "srun", "--ntasks-per-node"

    @classmethod
    def detect(cls) -> Self | None:
        size = "SLURM_STEP_NUM_TASKS" if _has("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        if not _has("SLURM_PROCID", size) or not cls._is_task():
            return None
        job = cls._read("SLURM_PROCID", size, "SLURM_LOCALID", "")
        nodes = _first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
        job_id = _first("SLURM_JOB_ID", "SLURM_JOBID")
        return attrs.evolve(
            job,
            local_size=cls._tasks_here(),
            default_host=nodes and _first_host(nodes),
            job_id=job_id and f"{job_id}.{_first('SLURM_STEP_ID', 'SLURM_STEPID')}",
        )

    @staticmethod
    def _is_task() -> bool:
        """A batch script and an interactive shell are task 0 as well, but have no peers."""
        if _number("SLURM_PROCID"):
            return True
        if _has("SLURM_PTY_PORT") and os.isatty(0):
            return False
        if _first("SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID"):
            return True
        # A container may pass on only some variables. sbatch sets ENVIRONMENT.
        return _has("MASTER_ADDR") and os.environ.get("ENVIRONMENT") != "BATCH"

    @staticmethod
    def _tasks_here() -> int | None:
        """From a list such as ``2(x3),1``: three nodes with two tasks, and then one with one."""
        node = _number("SLURM_NODEID")
        counts = _first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
        if node is None or counts is None:
            return None
        for tasks, repeats in _TASKS_PER_NODE.findall(counts):
            node -= int(repeats or 1)
            if node < 0:
                return int(tasks)
        return None


def detect_cluster() -> Cluster | None:
    """The job that this process belongs to, or ``None`` if it may start workers of its own."""
    if job := Torchrun.detect():
        return job
    if _has(LOCAL_WORKER):
        return None
    # The innermost launcher first: srun may have started mpirun.
    for kind in (RankVariables, OpenMpi, Slurm):
        if found := kind.detect():
            return found if found.size > 1 else None
    if _has("LOCAL_RANK", "NODE_RANK"):  # Lightning's own workers, which it joins itself.
        return None
    for name in _SIZES:
        if (size := _number(name) or 0) > 1:
            raise MisconfigurationException(
                f"{name}={size} says that this is one of several processes, but its rank is "
                "unknown. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each process. "
                f"{_TO_RUN_ALONE}"
            )
    return None


def _first_host(nodes: str) -> str:
    """``gpu07`` for ``gpu[07-09,12],big1``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _has(*names: str) -> bool:
    return all(os.environ.get(name) for name in names)


def _first(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 12):
        raise _invalid_variables([name])
    return int(text) if text else None


def _invalid_variables(names: list[str]) -> MisconfigurationException:
    shown = ", ".join(f"{name}={os.environ[name][:40]!r}" for name in names if _has(name))
    return MisconfigurationException(
        f"{shown}: these variables must be whole numbers, and each rank must be less than the "
        "number of processes. Start the job with torchrun, srun or mpirun, or unset them."
    )
