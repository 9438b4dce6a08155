"""XLA's own two ways to start on several devices."""

import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

from torchbay.accelerators.xla import runtime
from torchbay.distributed.serialization import pack, unpack
from torchbay.distributed.xla import XlaGroup
from torchbay.errors import MisconfigurationException
from torchbay.launch.child import Failure, WorkerArgs
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.local import TorchSettings
from torchbay.launch.processes import ProcessInUseError, Report, run_processes

R = TypeVar("R")


def launch_spmd(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """One process for all devices."""
    _refuse_cluster(config, "xla_spmd")
    if (count := len(config.devices)) > 1:
        import torch_xla.runtime as xr
        from torch_xla import _XLAC

        if not xr.is_spmd():
            if _XLAC._xla_get_spmd_config_is_locked():
                return _launch_spmd_apart(config, task)
            xr.use_spmd()
        if (found := xr.global_runtime_device_count()) != count:
            raise MisconfigurationException(
                f"strategy='xla_spmd' was given {count} devices, but the runtime has {found}, and "
                "it runs on all the devices of one machine. On a pod use strategy='xla_ddp'."
            )
    return [task(Process(config.devices[0]))]


def _launch_spmd_apart(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """torch_xla crashes if SPMD is turned on in a process that has computed without it."""
    if runtime() != "CPU":
        raise ProcessInUseError(
            "strategy='xla_spmd' cannot start in a process that holds the chips without SPMD. "
            "Start a new process, or call torch_xla.runtime.use_spmd() before any other run."
        )
    settings = TorchSettings.current()

    def run(args: WorkerArgs, report: Report) -> list[R]:
        settings.apply()
        return launch_spmd(config, task)

    return run_processes(config, run, [{}])[0]


def launch_processes(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """One process for each device, through ``torch_xla.launch``."""
    _refuse_cluster(config, "xla_ddp")
    if len(config.devices) > 1 and runtime() == "CPU":
        raise MisconfigurationException(
            f"strategy='xla_ddp' cannot run on {len(config.devices)} devices of XLA's CPU "
            "runtime, which has no collectives between them. Use strategy='xla_spmd'."
        )
    # From a process of our own, because XLA launches nothing once its runtime has started.
    run = functools.partial(_launch, config, task, TorchSettings.current())
    return run_processes(config, run, [{}])[0]


def _refuse_cluster(config: LaunchConfig, strategy: str) -> None:
    if config.cluster and config.cluster.size > 1:
        raise MisconfigurationException(
            f"strategy={strategy!r} starts XLA's own processes, and cannot join "
            "those of another launcher. Run the script with python, once on each machine."
        )


def _launch(
    config: LaunchConfig,
    task: Callable[[Process], R],
    settings: TorchSettings,
    args: WorkerArgs,
    report: Report,
) -> list[R]:
    import torch_xla

    # Outcomes come back in files, because `launch` drops them.
    folder, is_single = Path(args.folder), len(config.devices) == 1
    packed = pack("The run", config.backend, (config, task, settings))
    try:
        torch_xla.launch(_run_rank, (packed, folder), debug_single_process=is_single)
    except (BrokenProcessPool, _RankError):
        failures = [pickle.loads(each.read_bytes()) for each in folder.glob("*.failure")]
        died = Failure(None, "of torch_xla.launch died without a report.")
        report(min(failures, key=lambda each: each.time, default=died))
        raise
    by_rank = sorted(folder.glob("*.result"), key=lambda each: int(each.stem))
    return [unpack(each.read_bytes()) for each in by_rank]


class _RankError(Exception):
    """The only rank has failed, and has left its report."""


def _run_rank(index: int, packed: bytes, folder: Path) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    config, task, settings = unpack(packed)
    settings.apply()
    is_single = len(config.devices) == 1
    try:
        if not is_single and xr.addressable_device_count() > 1:
            raise MisconfigurationException(
                "strategy='xla_ddp' needs one device for each process, but these chips have two, "
                "whose threads would share one random state. Use strategy='xla_spmd'."
            )
        device = config.devices[0] if is_single else torch_xla.device()
        result = pack("The worker's result", task(Process(device, XlaGroup)))
        (folder / f"{index}.result").write_bytes(result)
    except Exception as error:
        (folder / f"{index}.failure").write_bytes(pickle.dumps(Failure.of(index, error)))
        if not is_single:
            os._exit(1)  # Only a death makes `launch` end the peers, which would wait for ever.
        raise _RankError from error
