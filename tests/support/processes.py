"""Running code in processes of its own, on loopback."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Calls `module:function`, and leaves the result in a folder under its rank.
_CALL = """
import importlib, os, pathlib, pickle, sys
module, name = sys.argv[1].split(":")
result = getattr(importlib.import_module(module), name)(pathlib.Path(sys.argv[2]))
ranks = map(os.environ.get, ["RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"])
rank = next(filter(None, ranks), 0)
pathlib.Path(sys.argv[2], f"result-{rank}").write_bytes(pickle.dumps(result))
"""

# torchrun's own stores would listen on every interface. It is given ones that do not.
_TORCHRUN = """
import socket, sys, torch.distributed.run
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

def serve(port, descriptor):
    return torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=descriptor,
        wait_for_workers=False,
    )

def serve_anywhere(*ignored):
    listener = socket.create_server(("127.0.0.1", 0))
    return serve(listener.getsockname()[1], listener.detach())

assert DynamicRendezvousHandler._create_tcp_store_server
DynamicRendezvousHandler._create_tcp_store_server = serve_anywhere
port, descriptor = int(sys.argv[1]), int(sys.argv[2])
store = serve(port, descriptor) if descriptor >= 0 else None
torch.distributed.run.main(sys.argv[3:])
"""


def environment(**extra):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def python(*arguments, check=True, cwd=None, stdin=None, timeout=400, **env):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**env),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def call(target, folder, **env):
    """The result of `module:function`, called with `folder` in a new interpreter."""
    python("-c", _CALL, target, folder, **env)
    return pickle.loads((folder / "result-0").read_bytes())


def torchrun(target, folder, *, nodes, per_node):
    """As `call`, in each rank of a torchrun job."""
    with agents(target, folder, nodes=nodes, per_node=per_node) as running:
        for node, agent in enumerate(running):
            assert agent.wait(400) == 0, (folder / f"node-{node}.log").read_text()
    return results(folder, nodes * per_node)


@contextlib.contextmanager
def agents(target, folder, *, nodes, per_node, restarts=0):
    """A torchrun for each node, with its standard error in ``node-N.log``."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        port, running = listener.getsockname()[1], []
        for node in range(nodes):
            descriptor = -1 if node else listener.fileno()
            options = f"--nnodes={nodes} --nproc-per-node={per_node} --local-addr=127.0.0.1"
            address = f"--node-rank={node} --master-addr=127.0.0.1 --master-port={port}"
            if restarts:
                address = (
                    f"--max-restarts={restarts} --rdzv-backend=c10d --rdzv-id=job "
                    f"--rdzv-endpoint=127.0.0.1:{port} --rdzv-conf=is_host=0"
                )
            arguments = ["-c", _TORCHRUN, port, descriptor, *f"{options} {address}".split()]
            arguments += ["--no-python", *command(target, folder)]
            log = stack.enter_context((folder / f"node-{node}.log").open("w"))
            passed = [] if node else [descriptor]
            running.append(stack.enter_context(started(*arguments, stderr=log, pass_fds=passed)))
        yield running


def command(target, folder):
    """What a launcher runs to call `module:function` with `folder`."""
    return [sys.executable, "-c", _CALL, target, str(folder)]


def results(folder, size):
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(size)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def loopback_store():
    """The environment for a Lightning job, whose own store would listen on every interface."""
    import torch.distributed

    listener = socket.create_server(("127.0.0.1", 0))
    store = torch.distributed.TCPStore(
        *listener.getsockname(),
        is_master=True,
        master_listen_fd=listener.detach(),
        wait_for_workers=False,
    )
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    yield address | {"TORCHELASTIC_USE_AGENT_STORE": "True"}


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    """A Python process that is ended on exit, with whatever it has started."""
    line, env = [sys.executable, *map(str, arguments)], {"OMP_NUM_THREADS": "1", **(env or {})}
    with subprocess.Popen(line, env=environment(**env), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
