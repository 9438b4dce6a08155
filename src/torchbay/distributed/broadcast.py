"""Making every rank's tensors equal to rank 0's."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 25 * 2**20

# One call each, where a Python loop over the tensors would show in the time of a small step.
flatten: Callable[[Sequence[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
unflatten: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = (
    torch._utils._unflatten_dense_tensors
)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups of one type, each large enough to be worth one message."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    # An empty tensor has nothing to send, and torch 2.9 would unflatten it to another shape.
    for tensor in filter(torch.numel, tensors):
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


@torch.no_grad()
def broadcast_from_main(tensors: Sequence[Tensor]) -> None:
    for bucket in buckets(tensors):
        flat = flatten(bucket)
        dist.broadcast(flat, 0)
        if dist.get_rank():
            for tensor, part in zip(bucket, unflatten(flat, bucket), strict=True):
                tensor.copy_(part)
