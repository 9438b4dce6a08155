"""What the strategies for the Trainer and for Fabric share. Lightning gives them no common base."""

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchbay.distributed import routes
from torchbay.distributed.groups import broadcast_from_main
from torchbay.integrations.lightning.adapter import Options
from torchbay.integrations.parameters import move_keeping_parameters
from torchbay.strategies.fsdp.units import shard

S = TypeVar("S", bound="BackendMixin")


if TYPE_CHECKING:

    class _LightningStrategy:
        """What the mixins use of a strategy. Any: the two families declare these separately."""

        cluster_environment: Any
        num_nodes: Any
        num_processes: Any

        def _configure_launcher(self) -> None: ...
        def setup_environment(self) -> None: ...
        def optimizer_step(self, *args: Any, **kwargs: Any) -> Any: ...

else:
    _LightningStrategy = object


class BackendMixin(_LightningStrategy):
    options: Options

    # Any: the arguments go to Lightning unchanged, and so does its result.
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self.options.bridge.mark_step()
        return result


class DistributedMixin(BackendMixin):
    _server: "dist.Store | None" = None

    def setup_environment(self) -> None:
        try:
            super().setup_environment()
        finally:
            self._server = None  # The process group keeps it for as long as it needs it.

    def _configure_launcher(self) -> None:
        self.options.require_job(self.cluster_environment, self.num_nodes * self.num_processes)
        super()._configure_launcher()

    def _get_process_group_backend(self) -> str:
        # Lightning asks this once the ranks are known, just before it makes the group.
        environment = self.cluster_environment
        if not dist.is_initialized() and routes.names_loopback(environment.main_address):
            routes.choose_gloo_interface([environment.main_address])
            os.environ.setdefault("NCCL_SOCKET_IFNAME", routes.LOOPBACK_INTERFACE)
            if environment.global_rank() == 0:
                self._server = _serve(environment.main_address, environment.main_port)
        return self.options.bridge.distributed_backend()


def _serve(host: str, port: int) -> "dist.Store | None":
    """A server for torch to share. Its own would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family).detach()
    except OSError:  # torchrun serves that port, or else torch reports that it is taken.
        return None
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
    )


class FsdpMixin(DistributedMixin):
    def _configure_launcher(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super()._configure_launcher()


def build_strategy(
    options: Options,
    single: Callable[[torch.device], S],
    ddp: Callable[[], S],
    fsdp: Callable[[], S],
) -> S:
    if options.strategy == "single":
        chosen = single(options.bridge.devices[0])
    else:
        chosen = ddp() if options.strategy == "ddp" else fsdp()
    chosen.options = options
    return chosen


def shard_for_lightning(model: nn.Module, device: torch.device, mesh: DeviceMesh) -> None:
    """Split the model in place, unless its owner or an earlier run has."""
    if not isinstance(model, FSDPModule):
        move_keeping_parameters(model, device)
        # DDP does this itself. FSDP would join pieces of each rank's own initial weights.
        broadcast_from_main([*model.parameters(), *model.buffers()])
        shard(model, mesh["data_parallel"])
