"""How the processes of a cluster job find each other before they form a group."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import socket
import time
import uuid

import attrs
import torch.distributed as dist

from torchbay.distributed import routes
from torchbay.errors import MisconfigurationException
from torchbay.launch.clusters import Cluster

#: Processes start at different speeds, and a run's `timeout` is meant for collectives.
_JOIN_SECONDS = 1800.0
_POLL_SECONDS = 0.005


@attrs.frozen
class Rendezvous:
    #: Holds no key of an earlier run or of an earlier attempt.
    store: dist.Store
    local_rank: int
    local_size: int


def wait_for_ranks(cluster: Cluster, timeout: float) -> Rendezvous:
    """Wait for all ranks, and point gloo at the network over which they are reached."""
    seconds = max(timeout, _JOIN_SECONDS)
    if not dist.is_initialized():
        host, port = cluster.address()
        shared = _store(host, port, cluster.rank == 0, seconds)
    else:
        host = os.environ.get("MASTER_ADDR") or cluster.default_host or ""
        shared = dist.distributed_c10d._get_default_store()  # noqa: SLF001 - a Python group has none
    job_store = dist.PrefixStore(f"torchbay/{cluster.job_id}", shared)
    host_info = json.dumps([socket.gethostname(), routes.resolve(host)])
    try:
        join = _join_as_other_rank if cluster.rank else _join_as_rank_0
        store = join(job_store, cluster, host_info, seconds)
        store.wait(["hosts"], datetime.timedelta(seconds=seconds))
        machines, masters = zip(*json.loads(store.get("hosts")), strict=True)
    except dist.DistError as error:
        raise MisconfigurationException(
            f"Rank {cluster.rank} lost contact with rank 0 while it waited for the job's "
            f"{cluster.size} processes ({error}). Look for an error in the output of rank 0."
        ) from error
    routes.choose_gloo_interface([each for each in masters if each])
    here = [rank for rank, machine in enumerate(machines) if machine == machines[cluster.rank]]
    local_rank = here.index(cluster.rank) if cluster.local_rank is None else cluster.local_rank
    local_size = cluster.local_size or max(len(here), local_rank + 1)
    return Rendezvous(store, local_rank, local_size)


# torchrun's store outlives a restart, and its count of restarts differs between machines. So each
# rank asks under a name that is new, and rank 0 answers with a new prefix. Nobody reads the
# answer to a question that a dead process left.
def _join_as_rank_0(
    job_store: dist.Store, cluster: Cluster, host_info: str, seconds: float
) -> dist.Store:
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    store = dist.PrefixStore(prefix, job_store)
    store.set("host/0", host_info)
    missing = list(range(1, cluster.size))
    while missing := [rank for rank in missing if not store.check([f"host/{rank}"])]:
        if time.monotonic() > deadline:
            raise MisconfigurationException(
                f"{len(missing)} of the job's {cluster.size} processes, including rank "
                f"{missing[0]}, did not join within {seconds:g} seconds. Every process must start "
                "the same run, with the same MASTER_ADDR and MASTER_PORT."
            )
        for question in (f"question/{rank}" for rank in missing):
            if job_store.check([question]):
                job_store.set(f"answer/{job_store.get(question).decode()}", prefix)
        time.sleep(_POLL_SECONDS)
    host_infos = [json.loads(store.get(f"host/{rank}")) for rank in range(cluster.size)]
    store.set("hosts", json.dumps(host_infos))
    return store


def _join_as_other_rank(
    job_store: dist.Store, cluster: Cluster, host_info: str, seconds: float
) -> dist.Store:
    name = uuid.uuid4().hex
    job_store.set(f"question/{cluster.rank}", name)
    job_store.wait([f"answer/{name}"], datetime.timedelta(seconds=seconds))
    store = dist.PrefixStore(job_store.get(f"answer/{name}").decode(), job_store)
    store.set(f"host/{cluster.rank}", host_info)
    return store


@functools.cache
def _store(host: str, port: int, is_main: bool, seconds: float) -> dist.Store:
    is_server = is_main and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    # torch would listen on every interface. If the port is taken, it shares or reports that.
    if is_server and routes.names_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with contextlib.suppress(OSError):
            listener = socket.create_server((host, port), family=family).detach()
    try:
        return dist.TCPStore(
            host,
            port,
            is_master=is_server,
            timeout=datetime.timedelta(seconds=seconds),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
        )
    except dist.DistError as error:
        raise MisconfigurationException(
            f"The job's processes cannot connect at {host}:{port} ({error}). Set MASTER_ADDR to "
            "the machine of rank 0, and MASTER_PORT to a port that is free there."
        ) from error
