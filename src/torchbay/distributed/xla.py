"""The processes of ``xla_ddp``, which talk through XLA's own collectives."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from torch import Tensor

from torchbay.distributed.groups import Reduction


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
