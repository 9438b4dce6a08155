"""Splitting a model for Lightning, as torchbay's own ``fsdp`` strategy does."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torchbay.distributed.broadcast import broadcast_from_main
from torchbay.engine.models import move_keeping_parameters
from torchbay.strategies.fsdp_units import shard


def shard_for_lightning(model: nn.Module, device: torch.device, mesh: DeviceMesh) -> None:
    """Split the model in place, unless its owner or an earlier run has."""
    if not isinstance(model, FSDPModule):
        move_keeping_parameters(model, device)
        # DDP does this itself. FSDP would join pieces of each rank's own initial weights.
        broadcast_from_main([*model.parameters(), *model.buffers()])
        shard(model, mesh["data_parallel"])
