"""One whole copy of the script for each device, started by torchrun's agent on loopback."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch.distributed as dist

from torchbay.cli.modules import import_modules
from torchbay.cli.run.findings import Findings
from torchbay.cli.run.job import Job
from torchbay.cli.run.script import run_here
from torchbay.distributed.routes import LOOPBACK_INTERFACE
from torchbay.errors import MisconfigurationException, TorchbayError
from torchbay.launch.threads import threads_per_worker

_LOOPBACK = "127.0.0.1"
_JOB = "job"


def run_copies(job: Job, count: int) -> Findings:
    if os.name != "posix" or not dist.is_available():
        raise MisconfigurationException(
            f"Starting {count} copies needs torch.distributed, on Linux or macOS. Use one device."
        )
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_worker(count)))
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    with tempfile.TemporaryDirectory(prefix="torchbay-") as name:
        # In a file, because every user can read a command line, and a param may be a secret.
        Path(name, _JOB).write_bytes(pickle.dumps(job))
        with _user_signals_passed_on():
            status = _launch(name, count)
        files = (Path(name, f"findings-{rank}") for rank in range(count))
        copies = [pickle.loads(each.read_bytes()) for each in files if each.exists()]
    return Findings.merged(copies, status)


def _launch(folder: str, count: int) -> int:
    """The status of a copy that failed, or else 0."""
    from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, launch_agent

    # The agent's own store would listen on every interface. It shares this one instead.
    listener = socket.create_server((_LOOPBACK, 0))
    store = dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        logs_specs=DefaultLogsSpecs(log_dir=folder),
        run_id=Path(folder).name,
        rdzv_backend="static",
        rdzv_endpoint=f"{_LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        local_addr=_LOOPBACK,
    )
    try:
        launch_agent(config, sys.executable, ["-u", "-m", __name__, folder])
    except ChildFailedError as error:
        # Not those that the agent ended because of it.
        codes = [each.exitcode for each in error.failures.values()]
        code = next((each for each in codes if each != -signal.SIGTERM), codes[0])
        return int(code if code > 0 else 128 - code)
    except SignalException as error:
        return 128 + error.sigval
    return 0


@contextlib.contextmanager
def _user_signals_passed_on() -> Iterator[None]:
    """Schedulers warn a job with these. The agent passes on only the signals that end one."""

    def pass_on(number: int, frame: object) -> None:
        for copy in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                copy.send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def _run_copy(folder: Path, rank: str) -> int:
    job: Job = pickle.loads((folder / _JOB).read_bytes())
    try:
        import_modules(job.modules)
        placement, device = job.place()
        assert device is not None, "torchrun's variables make this process one rank of a job"
        findings = run_here(job, placement, device)
    except TorchbayError as error:
        print(f"torchbay: {error}", file=sys.stderr)
        return 1
    # Renamed, because the agent may end this copy at any moment.
    staged = folder / f"staged-{rank}"
    staged.write_bytes(pickle.dumps(findings))
    staged.replace(folder / f"findings-{rank}")
    # Not the verdict: the agent would end the other copies before they had given theirs.
    return findings.script_status


if __name__ == "__main__":
    sys.exit(_run_copy(Path(sys.argv[1]), os.environ["LOCAL_RANK"]))
