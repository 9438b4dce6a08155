"""The processes of ``xla_ddp``, which talk through XLA's own collectives."""

from collections.abc import Sequence

from torch import Tensor

from torchbay.distributed.groups import Reduction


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

        return xm.rendezvous("torchbay", packed)

    def broadcast(self, packed: bytes, source: int) -> bytes:
        return self.gather(packed)[source]

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        import torch_xla.core.xla_model as xm

        xm.collective_broadcast([each.data for each in tensors])

    def close(self) -> None:
        """The runtime ends with the process."""
