"""Accelerate's process-wide state, which Transformers uses too."""

import os

import torch

from torchbay.errors import MisconfigurationException
from torchbay.integrations.bridge import importing
from torchbay.integrations.session import Request, Session

with importing("accelerate"):
    from accelerate import PartialState
    from accelerate.utils import (
        DistributedType,
        get_distributed_backend,
        is_torch_xla_available,
        parse_flag_from_env,
    )

#: Accelerate's names for torchbay's precisions.
MIXED_PRECISIONS = {"32-true": "no", "bf16-mixed": "bf16", "16-mixed": "fp16"}


def configure(request: Request, caller: str) -> Session:
    """Start the session, and make Accelerate's state agree with it."""
    device = request.device
    if device.type == "cpu" and request.bridge.precision == "16-mixed":
        raise MisconfigurationException(
            "precision='16-mixed': on the CPU, Accelerate would compute in float32 instead. "
            "Use 'bf16-mixed'."
        )
    if is_torch_xla_available() and device.type.upper() != DistributedType.XLA.value:
        raise MisconfigurationException(
            f"Accelerate uses torch_xla wherever it is installed, so it cannot train on {device}. "
            "Set USE_TORCH_XLA=0."
        )
    if _exists() and (found := _mismatch(device, request.world_size)):
        raise MisconfigurationException(
            f"{caller} was called too late: {found}. Call it before the first Accelerator, "
            "PartialState or TrainingArguments of the process."
        )

    session = request.start()
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    if is_native(session) or session.group.size == 1:
        PartialState(cpu=device.type == "cpu")
    else:
        # Under this name Accelerate wraps a model in DDP and assumes nothing of its device.
        PartialState(cpu=True, backend="gloo")
    require_agreement(session)
    session.checks["accelerate"] = lambda optimizer: require_agreement(session)
    return session


def is_native(session: Session) -> bool:
    """Whether Accelerate knows the device. In a job, it takes the local rank for its index."""
    return get_distributed_backend(session.device.type) is not None and session.is_indexed_by_rank


def require_agreement(session: Session) -> None:
    """Refuse to go on if Accelerate would not train where, and with whom, it was asked to."""
    if not _exists():
        return
    if found := _mismatch(session.device, session.group.size):
        raise MisconfigurationException(
            f"{found}. Each TrainingArguments resets that state, also one from "
            "dataclasses.replace, so make every one with **training_kwargs(...). Otherwise check "
            "the ACCELERATE_* environment variables, and that your version of Accelerate is tested."
        )
    kind = PartialState().distributed_type
    if kind == DistributedType.MULTI_CPU and parse_flag_from_env("ACCELERATE_USE_FSDP"):
        raise MisconfigurationException(
            f"Accelerate would ignore FSDP on {session.device} and keep the full model on each "
            "process. Remove the FSDP plugin and unset ACCELERATE_USE_FSDP. To shard the model, "
            "use DeepSpeed or torchbay's own Engine."
        )
    is_placed = is_native(session) or "deepspeed" in session.checks
    if kind == DistributedType.DEEPSPEED and not is_placed:
        raise MisconfigurationException(
            f"DeepSpeed would choose its own device, not {session.device}. Call set_accelerator "
            "from torchbay.integrations.deepspeed first, with the same backend."
        )


def _exists() -> bool:
    # Making a PartialState is the only public way to ask, and would set one up.
    return bool(PartialState._shared_state)  # noqa: SLF001


def _mismatch(device: torch.device, world_size: int) -> str | None:
    state = PartialState()
    if is_same_device(state.device, device) and state.num_processes == world_size:
        return None
    return (
        f"Accelerate is set up for {state.device} and {state.num_processes} process(es), "
        f"not for {device} and {world_size}"
    )


def is_same_device(first: torch.device, second: torch.device) -> bool:
    return (first.type, first.index or 0) == (second.type, second.index or 0)
