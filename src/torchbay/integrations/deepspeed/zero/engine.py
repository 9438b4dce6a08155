"""Starting a DeepSpeed engine in a worker, on our device, process group and timeout."""

import contextlib
import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.distributed.groups import new_group
from torchbay.distributed.routes import INTERFACE, LOOPBACK_INTERFACE
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import StrategyContext

# DeepSpeed's default of 5e8 elements takes 2 GB for each bucket.
_BUCKET_ELEMENTS = 10**7


def ensure_process_group(context: StrategyContext, cleanups: contextlib.ExitStack) -> None:
    """Without one, DeepSpeed would try to discover a job through MPI, Azure ML or SageMaker."""
    if context.collectives.distributed_backend is None:
        if dist.is_initialized():
            raise MisconfigurationException(
                "strategy='deepspeed' on one device needs a process group of its own, but this "
                "process has one already. Destroy it first, or run on all of its ranks."
            )
        named = getattr(context.target.accelerator, "distributed_backend", None)
        backend = named() if named else dist.get_default_backend_for_device(context.device)
        _set_variable(INTERFACE, LOOPBACK_INTERFACE, cleanups)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        cleanups.callback(dist.destroy_process_group)
    _set_variable("LOCAL_RANK", str(context.collectives.local_rank), cleanups)


# Any: DeepSpeed has no types, and its engine holds another class of optimizer at each stage.
def start_engine(
    context: StrategyContext,
    model: nn.Module,
    optimizer: Optimizer,
    settings: Mapping[str, object],
    cleanups: contextlib.ExitStack,
) -> Any:
    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(_is_relevant)
    cleanups.callback(logger.removeFilter, _is_relevant)
    import deepspeed
    from deepspeed.accelerator import get_accelerator, set_accelerator
    from deepspeed.utils import groups

    from torchbay.integrations.deepspeed.adapter import install

    cleanups.callback(set_accelerator, get_accelerator())
    install(context.target.accelerator, context.device)
    # It would clone the default group without our timeout, and keep the clone for later runs.
    cleanups.callback(setattr, groups, "_WORLD_GROUP", None)
    is_alone = context.collectives.world_size == 1
    groups._WORLD_GROUP = dist.group.WORLD if is_alone else new_group(context.timeout)  # noqa: SLF001
    # Stage 3 replaces this function for the whole process.
    cleanups.callback(setattr, nn.functional, "linear", nn.functional.linear)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "reduce_bucket_size": _BUCKET_ELEMENTS,
            "allgather_bucket_size": _BUCKET_ELEMENTS,
            "stage3_param_persistence_threshold": 0,
            **settings,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config, dist_init_required=False
    )
    cleanups.callback(engine.destroy)
    return engine


def rebuilt(optimizer: Optimizer, groups: Sequence[Mapping[str, object]]) -> Optimizer:
    """An optimizer of the same class and settings, for other groups of parameters."""
    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters
    settings = {name: each for name, each in optimizer.defaults.items() if name in accepted}
    twin = kind([dict(each) for each in groups], **settings)
    # Some optimizers keep settings as attributes.
    plain = (int, float, str, tuple, type(None))
    vars(twin).update({k: v for k, v in vars(optimizer).items() if isinstance(v, plain)})
    return twin


def require_elementwise(optimizer: Optimizer) -> None:
    """ZeRO steps flat slices of the weights, so test that the update does not depend on shapes."""
    problem = (
        f"strategy='deepspeed' updates flat slices of the weights, but {type(optimizer).__name__} "
        "does not work element-wise. Use an optimizer such as AdamW, or strategy='ddp'."
    )
    values = torch.linspace(-2, 3, 24, device="cpu")

    def stepped(parts: Sequence[Tensor]) -> Tensor:
        parameters = [each.clone().requires_grad_() for each in parts]
        own = {**optimizer.param_groups[0], "params": parameters, "lr": 0.1}
        probe = rebuilt(optimizer, [own | dict.fromkeys({"fused", "capturable"} & {*own}, False)])
        for _ in range(3):
            for each in parameters:
                each.grad = each.detach().square() - 1
            probe.step()
        return torch.cat([each.detach().flatten() for each in parameters])

    try:
        is_same = torch.allclose(stepped([values.view(4, 6)]), stepped([values[:7], values[7:]]))
    except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        raise MisconfigurationException(f"{problem} A trial step raised: {error}") from error
    if not is_same:
        raise MisconfigurationException(problem)


def _is_relevant(record: logging.LogRecord) -> bool:
    """We choose the device, and try the optimizer, so these two warnings would mislead."""
    said = record.getMessage()
    return "Setting accelerator to CPU" not in said and "untested optimizer" not in said


def _set_variable(name: str, value: str, cleanups: contextlib.ExitStack) -> None:
    """Set it until the clean-up, unless it is set already."""
    if name not in os.environ:
        os.environ[name] = value
        cleanups.callback(os.environ.pop, name, None)
