"""Any registered backend inside DeepSpeed."""

import functools
import os

import torch

from torchbay.core.registry import Registry
from torchbay.errors import MisconfigurationException
from torchbay.integrations.bridge import importing
from torchbay.integrations.session import Request, current_session
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument

with importing("deepspeed"):
    from deepspeed import comm
    from deepspeed.accelerator import get_accelerator

    from torchbay.integrations.deepspeed import adapter


def set_accelerator(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    timeout: float = 1800.0,
    registry: Registry[Accelerator] | None = None,
) -> torch.device:
    """Call this before ``deepspeed.initialize``. Arguments as for `Engine`.

    It selects and returns the process's device, and joins the distributed job, if there is one.
    DeepSpeed's config sets the precision.

    For the whole process, it sets DeepSpeed's accelerator and communication backend,
    ``LOCAL_RANK``, and what `torchbay.integrations.session` lists. Outside a job it also makes a
    process group, on loopback.
    """
    request = Request.of(accelerator, devices, "32-true", registry, timeout)
    earlier = current_session()
    if comm.is_initialized() and not (
        request.is_current and earlier and "deepspeed" in earlier.checks
    ):
        raise MisconfigurationException(
            f"set_accelerator was called too late: DeepSpeed has started on "
            f"{get_accelerator().current_device_name()}. Call it before deepspeed.initialize and "
            "deepspeed.init_distributed, and use only one backend in a process."
        )
    session = request.start()
    # Without these two, DeepSpeed tries to discover a job through MPI, Azure ML or SageMaker.
    session.require_process_group()
    os.environ["LOCAL_RANK"] = str(session.group.local_rank)
    adapter.install(session.bridge.backend.accelerator, session.device)
    comm.init_distributed(dist_backend=session.bridge.distributed_backend())

    _require_agreement(session.device, request.world_size)
    session.checks["deepspeed"] = functools.partial(_check_step, session.device, request.world_size)
    return session.device


def _require_agreement(device: torch.device, world_size: int) -> None:
    found, size = torch.device(get_accelerator().device_name(0)), comm.get_world_size()
    if (found.type, found.index or 0, size) != (device.type, device.index or 0, world_size):
        raise MisconfigurationException(
            f"DeepSpeed is set up for {found} and {size} process(es), not for {device} and "
            f"{world_size}. Do not set its accelerator or create its process group elsewhere."
        )


def _check_step(device: torch.device, world_size: int, optimizer: torch.optim.Optimizer) -> None:
    if comm.is_initialized():
        _require_agreement(device, world_size)
    # DeepSpeed chose its kernels when it was imported, for the device that it found then.
    is_compiled = type(optimizer).__module__.startswith("deepspeed.ops.")
    if is_compiled and not adapter.is_native(device):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if not all(each.is_cpu for each in parameters):
            raise MisconfigurationException(
                f"DeepSpeed's {type(optimizer).__name__} has no kernel for {device.type} devices. "
                'Pass a torch optimizer to deepspeed.initialize, or put "torch_adam": true in '
                "the optimizer's params in the config."
            )
