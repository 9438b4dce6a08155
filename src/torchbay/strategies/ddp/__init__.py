"""The settings of the ``ddp`` strategy."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from torchbay.core.options import flag, positive_number
from torchbay.errors import MisconfigurationException
from torchbay.strategies.protocols import StrategyContext, StrategyRuntime
from torchbay.strategies.single import SingleRuntime


@attrs.frozen(kw_only=True)
class DDP:
    """A full copy of the model on each device, with gradients averaged by torch's DDP."""

    #: The size of a gradient bucket, in MiB. ``None`` is torch's default of 25.
    bucket_cap_mb: float | None = None
    #: Whether to search each loss's graph for unused parameters. With ``False``, the all-reduce
    #: overlaps with the backward pass even with custom autograd functions, and a gradient that
    #: arrives twice, as through reentrant checkpointing, is an error.
    find_unused_parameters: bool = True
    #: As for ``DistributedDataParallel.register_comm_hook``. Any: the state is the hook's own.
    comm_hook: "Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]] | None" = None
    #: Makes the hook's state from the process group, once for each model. Without it, the state
    #: is the group itself, as torch's default hooks expect.
    comm_state: "Callable[[dist.ProcessGroup], object] | None" = None

    def __attrs_post_init__(self) -> None:
        flag("find_unused_parameters", self.find_unused_parameters)
        if self.bucket_cap_mb is not None:
            positive_number("bucket_cap_mb", self.bucket_cap_mb)
        for name in ("comm_hook", "comm_state"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise MisconfigurationException(
                    f"{name} is a {type(value).__name__}, but it must be a function. Pass, for "
                    "example, comm_hook=powerSGD_hook, comm_state=PowerSGDState."
                )
        if self.comm_state and not self.comm_hook:
            raise MisconfigurationException(
                "comm_state is used only with comm_hook. Pass comm_hook too."
            )

    def start(self, context: StrategyContext) -> StrategyRuntime:
        if context.collectives.world_size == 1:
            return SingleRuntime()
        # Here, because torch may be built without torch.distributed.
        from torchbay.strategies.ddp.runtime import DDPRuntime

        return DDPRuntime(
            context,
            bucket_cap_mb=self.bucket_cap_mb,
            searches_graph=self.find_unused_parameters,
            add_comm_hook=self._add_comm_hook if self.comm_hook else None,
        )

    def _add_comm_hook(self, ddp: "torch.nn.parallel.DistributedDataParallel") -> None:
        hook, group = self.comm_hook, ddp.process_group
        assert hook is not None

        # torch wants a hook with a name, and with annotations that are not strings.
        def named(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            return hook(state, bucket)

        ddp.register_comm_hook(self.comm_state(group) if self.comm_state else group, named)
