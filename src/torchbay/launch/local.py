"""One process for each device: this one as rank 0, and new interpreters as the others."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchbay.distributed.dtensors import is_sharded
from torchbay.distributed.groups import join, require_backend, stop_waiting
from torchbay.distributed.routes import LOOPBACK_INTERFACE
from torchbay.distributed.trees import leaves, map_leaves
from torchbay.errors import MisconfigurationException
from torchbay.launch.child import Child
from torchbay.launch.clusters import LOCAL_WORKER, RANK_VARIABLES
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.joining import run_in_cluster
from torchbay.launch.processes import Pool
from torchbay.launch.rank_variables import probe
from torchbay.launch.rank_zero import STORE, RankZero
from torchbay.launch.tasks import Run, Task
from torchbay.launch.termination import DeferredTermination, Terminated, forking_loader_workers
from torchbay.launch.threads import threads_per_worker

R = TypeVar("R")

_launching = threading.Lock()


def launch(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """Run `task` once for each device: here alone, in the job that exists, or with new peers."""
    devices = config.devices
    if (config.cluster.size if config.cluster else len(devices)) == 1:
        return [task(Process(devices[0]))]
    if config.cluster:
        return [run_in_cluster(config, config.cluster, task)]
    require_backend(config.backend, devices[0])
    run = functools.partial(_run_rank, config, task)
    own, *others = (_environment(rank, len(devices)) for rank in range(len(devices)))
    with _only_run(), Pool(dict(enumerate(others, 1))) as pool:
        _send_run(pool, run, (config, list(devices).__getitem__), own)
        with _as_rank_0(own):
            (result,) = RankZero(pool, config, run).run()
    return [_on_host(result), *pool.results()]


def run_processes(
    config: LaunchConfig,
    task: Callable[[Child], R],
    count: int,
    device_of: Callable[[int], torch.device],
) -> list[R]:
    """Run `task` in `count` new processes, for a runtime in which this one cannot take part.

    Each first calls `device_of` with its number, and then unpacks its tensors onto that device.
    """
    # A Jupyter kernel shows their standard error, though that is no terminal.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    environment = {"TORCHBAY_NOTEBOOK": "1"} if is_notebook else {}
    with Pool(dict.fromkeys(range(count), environment)) as pool:
        _send_run(pool, task, (config, device_of), None)
        RankZero(pool, config, None).run()
    return pool.results()


def _send_run(pool: Pool, task: Task, run: Run, as_rank_0: Mapping[str, str] | None) -> None:
    """`as_rank_0` is what this process will add to its environment, if it is to be a rank."""
    with DeferredTermination() as termination:
        pool.send(task, run)
        if as_rank_0:
            pool.answers.note_all()
            pool.answers.use(functools.partial(probe, dict(os.environ), as_rank_0))
        pool.wait(lambda: termination.is_requested or pool.is_ready)
    pool.answers.is_running = bool(as_rank_0)


def _run_rank(config: LaunchConfig, task: Callable[[Process], R], child: Child) -> R:
    devices = config.devices
    # A file needs no port, and torch's TCP store would listen on every interface.
    store = dist.FileStore(str(Path(child.folder, STORE)), -1)
    connect = functools.partial(
        join,
        config.backend,
        devices[child.rank],
        store,
        rank=child.rank,
        local_rank=child.rank,
        size=len(devices),
        timeout=config.timeout,
    )

    def on_failure(error: BaseException) -> None:
        child.report(error)
        # Waiting for a peer that is dead or stuck would use up the time left for the teardown.
        if not (isinstance(error, Terminated) and error.was_deferred):
            stop_waiting(store, len(devices))

    with forking_loader_workers():
        return task(Process(devices[child.rank], connect, on_failure))


@contextlib.contextmanager
def _only_run() -> Iterator[None]:
    if dist.is_initialized() or not _launching.acquire(blocking=False):
        raise MisconfigurationException(
            "This process would be rank 0 of a run on several devices, but another run or "
            "torch.distributed's default group is active in it, and a process can have only one. "
            "Start the runs one after another or from separate processes, and call "
            "torch.distributed.destroy_process_group() for a group of your own."
        )
    try:
        yield
    finally:
        _launching.release()


@contextlib.contextmanager
def _as_rank_0(variables: Mapping[str, str]) -> Iterator[None]:
    """Give this process what the other ranks were started with, and then take it back."""
    before = {name: os.environ.get(name) for name in variables}
    threads, excepthook = torch.get_num_threads(), sys.excepthook
    try:
        os.environ.update(variables)
        if not before["OMP_NUM_THREADS"]:
            torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
        yield
    except BaseException:
        # torch names groups by a count that only this resets, also after a join that failed.
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        raise
    finally:
        torch.set_num_threads(threads)
        sys.excepthook = excepthook  # torch's would put "[rank0]:" before each line.
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _environment(rank: int, size: int) -> dict[str, str]:
    threads = min(threads_per_worker(size), torch.get_num_threads())
    return dict(zip(RANK_VARIABLES, map(str, (rank, size, rank, size)), strict=True)) | {
        LOCAL_WORKER: "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
    }


# Any: the result is the task's.
def _on_host(result: object) -> Any:
    """As the other ranks' results arrive."""

    def is_on_device(each: object) -> bool:
        is_elsewhere = isinstance(each, torch.Tensor) and not (each.is_cpu or each.is_meta)
        return is_elsewhere and not is_sharded(each)

    if not any(map(is_on_device, leaves(result))):
        return result
    return map_leaves(result, lambda tensor, _: tensor.detach().cpu(), is_on_device)
