"""XLA's own two ways to start on several devices, and the group that joins its processes."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from torchbay.distributed.groups import Reduction
from torchbay.errors import MisconfigurationException
from torchbay.integrations.xla.backend import runtime
from torchbay.integrations.xla.chips import devices_per_chip
from torchbay.launch.child import Child
from torchbay.launch.config import LaunchConfig, Process
from torchbay.launch.local import run_processes
from torchbay.launch.processes import ProcessInUseError

R = TypeVar("R")


def launch_spmd(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """One process for all devices."""
    _refuse_cluster(config, "xla_spmd")
    if (count := len(config.devices)) > 1:
        import torch_xla.runtime as xr
        from torch_xla import _XLAC

        if not xr.is_spmd():
            if _XLAC._xla_get_spmd_config_is_locked():  # noqa: SLF001 - it has no public form
                return _launch_spmd_in_child(config, task)
            xr.use_spmd()
        if (found := xr.global_runtime_device_count()) != count:
            raise MisconfigurationException(
                f"strategy='xla_spmd' was given {count} devices, but the runtime has {found}. It "
                "must use all the devices of one machine. On a TPU pod, use strategy='xla_ddp'."
            )
    return [task(Process(config.devices[0]))]


def _launch_spmd_in_child(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """torch_xla crashes if SPMD is turned on in a process that has computed without it."""
    if runtime() != "CPU":
        raise ProcessInUseError(
            "strategy='xla_spmd' cannot start in a process that has used the chips without SPMD. "
            "Start a new process, or call torch_xla.runtime.use_spmd() before any other run."
        )

    def start(rank: int) -> torch.device:
        import torch_xla.runtime as xr

        xr.use_spmd()  # Before the script's tensors arrive on the device.
        return config.devices[0]

    def run(child: Child) -> list[R]:
        return launch_spmd(config, lambda own: task(attrs.evolve(own, on_failure=child.report)))

    return run_processes(config, run, 1, start)[0]


def launch_processes(config: LaunchConfig, task: Callable[[Process], R]) -> list[R]:
    """One process for each device, joined by XLA's runtime."""
    _refuse_cluster(config, "xla_ddp")
    if len(config.devices) > 1 and runtime() == "CPU":
        raise MisconfigurationException(
            f"strategy='xla_ddp' cannot run on {len(config.devices)} devices of XLA's CPU "
            "runtime, which has no collectives between them. Use strategy='xla_spmd'."
        )
    if len(config.devices) > 1 and runtime() == "TPU" and max(devices_per_chip()) > 1:
        raise MisconfigurationException(
            "strategy='xla_ddp' needs one device for each process, but each of these chips has "
            "two, which would share one random state. Use strategy='xla_spmd'."
        )
    run = functools.partial(_run_rank, config, task)
    return run_processes(config, run, len(config.devices), functools.partial(_start_rank, config))


def _refuse_cluster(config: LaunchConfig, strategy: str) -> None:
    if config.cluster and config.cluster.size > 1:
        raise MisconfigurationException(
            f"strategy={strategy!r} starts XLA's own processes, and cannot join "
            "those of another launcher. Run the script with python, once on each machine."
        )


def _start_rank(config: LaunchConfig, rank: int) -> torch.device:
    # What torch_xla.launch does in each of its processes. That then calls the function in a
    # thread, where SIGTERM cannot be handled, and makes loader workers start by spawn.
    from torch_xla._internal import pjrt

    if len(config.devices) == 1:
        pjrt.initialize_singleprocess()
    else:
        pjrt.initialize_multiprocess(rank, len(config.devices))
    return _own_device(config)


def _own_device(config: LaunchConfig) -> torch.device:
    import torch_xla

    return config.devices[0] if len(config.devices) == 1 else torch_xla.device()


def _run_rank(config: LaunchConfig, task: Callable[[Process], R], child: Child) -> R:
    return task(Process(_own_device(config), XlaGroup, child.report))


@contextlib.contextmanager
def keeping_seed() -> Iterator[None]:
    """Each sync reseeds XLA, and a resumed run does not make the same calls as an unbroken one."""
    import torch_xla.core.xla_model as xm

    seed = xm.get_rng_state()
    try:
        yield
    finally:
        xm.set_rng_state(seed)


class XlaGroup:
    backend = "xla"

    def __init__(self) -> None:
        import torch_xla.runtime as xr

        self.rank, self.local_rank = xr.global_ordinal(), xr.local_ordinal()
        self.size = xr.world_size()

    def barrier(self) -> None:
        self.gather(b"")

    def reduce(self, tensor: Tensor, op: Reduction) -> Tensor:
        import torch_xla
        import torch_xla.core.xla_model as xm

        return xm.all_reduce(op, tensor.to(torch_xla.device())).to(tensor.device)

    def gather(self, packed: bytes) -> list[bytes]:
        import torch_xla.core.xla_model as xm

        with keeping_seed(), warnings.catch_warnings():
            # torch_xla calls a function that it has deprecated itself.
            warnings.filterwarnings("ignore", "Use torch_xla.device instead")
            return xm.rendezvous("torchbay", packed)

    def broadcast(self, packed: bytes, source: int) -> bytes:
        return self.gather(packed)[source]

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        import torch_xla.core.xla_model as xm

        xm.collective_broadcast([each.data for each in tensors])

    def close(self) -> None:
        """The runtime ends with the process."""
