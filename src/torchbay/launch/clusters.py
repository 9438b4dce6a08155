"""Jobs that another launcher has started, as their environment variables describe them."""

import os
import re
import zlib

import attrs

from torchbay.errors import MisconfigurationException

#: Set in the ranks of a run that torchbay starts. Their ``RANK`` describes no job to join.
LOCAL_WORKER = "TORCHBAY_LOCAL_WORKER"
RANK_VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]

_MPIRUN = [f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_LOOPBACK = "127.0.0.1"
# Below the ports that Linux hands out by itself.
_PORTS = range(15000, 29000)
_TASKS_PER_NODE = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?")
#: MPICH's, MVAPICH's and JSM's, which do not say how the processes connect.
_OTHER_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE")
_TO_RUN_ALONE = "To run this process on its own, set RANK=0 and WORLD_SIZE=1."


@attrs.frozen
class Cluster:
    """This process's place in a job of several."""

    #: What started the job, and the option that sets the processes on each machine.
    launcher: str
    count_option: str
    rank: int
    size: int
    #: ``None`` where the launcher does not say.
    local_rank: int | None
    local_size: int | None
    #: Where rank 0 is, if that is known without ``MASTER_ADDR``.
    default_host: str | None = None
    #: The same in all processes of the job, and in no other job.
    job_id: str | None = None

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


def detect_cluster() -> Cluster | None:
    """The job that this process belongs to, or ``None`` if it may start workers of its own."""
    if _has(LOCAL_WORKER) and not _has("TORCHELASTIC_RUN_ID"):
        return None
    if _has("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        return _read("torchrun", "--nproc-per-node", RANK_VARIABLES)
    if _has(LOCAL_WORKER):
        return None
    if job := _innermost_job():
        return job if job.size > 1 else None
    if _has("LOCAL_RANK", "NODE_RANK"):  # Lightning's own workers, which it joins itself.
        return None
    for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", *_OTHER_SIZES):
        if (size := _number(name) or 0) > 1:
            raise MisconfigurationException(
                f"{name}={size} says that this is one of several processes, but its rank is "
                "unknown. Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each process. "
                f"{_TO_RUN_ALONE}"
            )
    return None


def _innermost_job() -> Cluster | None:
    """srun may have started mpirun, and either may have started a launcher of the user's."""
    if _has("RANK", "WORLD_SIZE"):
        return _read("The launcher that set WORLD_SIZE", "LOCAL_WORLD_SIZE", RANK_VARIABLES)
    if _has(*_MPIRUN[:2]):
        return attrs.evolve(_read("mpirun", "-npernode", _MPIRUN), job_id=_first("PMIX_NAMESPACE"))
    size = "SLURM_STEP_NUM_TASKS" if _has("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if not (_has("SLURM_PROCID", size) and _is_slurm_task()):
        return None
    nodes = _first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    job_id = _first("SLURM_JOB_ID", "SLURM_JOBID")
    return attrs.evolve(
        _read("srun", "--ntasks-per-node", ["SLURM_PROCID", size, "SLURM_LOCALID", ""]),
        local_size=_slurm_tasks_here(),
        default_host=nodes and _first_host(nodes),
        job_id=job_id and f"{job_id}.{_first('SLURM_STEP_ID', 'SLURM_STEPID')}",
    )


def _read(launcher: str, count_option: str, names: list[str]) -> Cluster:
    """`names` hold the rank and the size, and then their local forms, which may be absent."""
    rank, size, local_rank, local_size = map(_number, names)
    if rank is None or size is None or rank >= size:
        raise _invalid_variables(names)
    if local_size is not None and not (local_rank or 0) < local_size <= size:
        raise _invalid_variables(names)
    return Cluster(launcher, count_option, rank, size, local_rank, local_size)


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell are task 0 as well, but have no peers."""
    if _number("SLURM_PROCID"):
        return True
    if _has("SLURM_PTY_PORT") and os.isatty(0):
        return False
    if _first("SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_STEPID"):
        return True
    # A container may pass on only some variables. sbatch sets ENVIRONMENT.
    return _has("MASTER_ADDR") and os.environ.get("ENVIRONMENT") != "BATCH"


def _slurm_tasks_here() -> int | None:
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
