"""Where ZeRO keeps this rank's part of each parameter, and whole tensors from those parts."""

from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torchbay.distributed.meshes import mesh_over
from torchbay.strategies.protocols import StrategyContext


@attrs.frozen
class Partition:
    """This rank holds `length` elements of the flattened parameter, from `start` on."""

    shape: torch.Size
    start: int
    length: int

    def cut(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + self.length]


@attrs.frozen
class MasterPartition:
    """A partition's place in the flat float32 tensor that the optimizer really steps."""

    partition: Partition
    master: Tensor
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        """Its elements of the master, or of one of the optimizer's states for the master."""
        return flat.detach()[self.offset : self.offset + self.partition.length]


# Any, here and below: DeepSpeed has no types, and adds its attributes to the parameters.
def stage_3_partition(parameter: Any, rank: int) -> Partition:
    size = parameter.ds_tensor.numel()
    start = min(rank * size, parameter.ds_numel)
    return Partition(parameter.ds_shape, start, min(size, parameter.ds_numel - start))


def master_partitions(zero: Any, stage: int, rank: int) -> dict[Tensor, MasterPartition]:
    found = {}
    if stage == 3:
        for parameter in (each for group in zero.fp16_groups for each in group):
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            master = zero.fp32_partitioned_groups_flat[group]
            found[parameter] = MasterPartition(stage_3_partition(parameter, rank), master, offset)
        return found
    for at, master in enumerate(zero.single_partition_of_fp32_groups):
        size, flat = int(zero.partition_size[at]), zero.bit16_groups_flat[at]
        for parameter in zero.bit16_groups[at]:
            # Each parameter is a view of its group's flat tensor, which is cut into equal parts.
            first = parameter.storage_offset() - flat.storage_offset() - rank * size
            low, high = (min(max(each, 0), size) for each in (first, first + parameter.numel()))
            partition = Partition(parameter.shape, max(low - first, 0), high - low)
            found[parameter] = MasterPartition(partition, master, low)
    return found


class Assembler:
    """Turns ZeRO's flat partitions into what a state dict holds under FSDP."""

    def __init__(self, context: StrategyContext, host_group: "dist.ProcessGroup | None") -> None:
        self._collectives = context.collectives
        self._mesh = mesh_over([host_group], "cpu") if host_group else None

    def __call__(self, partition: Partition, own: Tensor) -> Tensor:
        """A tensor on the host that is sharded by rows. Every rank must call this."""
        whole = torch.zeros(partition.shape, dtype=own.dtype, device="cpu")
        partition.cut(whole).copy_(own[: partition.length])
        whole = self._collectives.all_reduce(whole, "sum").to(own.dtype)
        if self._mesh is None or not whole.ndim:
            return whole
        rank, rows = self._collectives.rank, -(-len(whole) // self._collectives.world_size)
        local = whole[rank * rows : (rank + 1) * rows].clone()
        return DTensor.from_local(
            local, self._mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
