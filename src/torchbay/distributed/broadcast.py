"""Making every rank's tensors equal to rank 0's."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 25 * 2**20
# From here on, copying a tensor into a bucket and back costs more than a message.
_OWN_MESSAGE_BYTES = 2**20
# What every process group carries. Other types travel as bytes.
_COMMON_TYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}


def is_dense(tensor: Tensor) -> bool:
    """Whether each element has memory of its own, which a sparse or an expanded tensor lacks."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


@torch.no_grad()
def broadcast_from_main(tensors: Sequence[Tensor]) -> None:
    """Overwrite dense tensors, which have the same shapes on every rank, with rank 0's."""
    for bucket in _buckets(tensors):
        # Through `data`, here and below, or a backward pass still to come would refuse to run.
        first = bucket[0].data
        is_in_place = len(bucket) == 1 and _is_plain_memory(first)
        flat = first.view(-1) if is_in_place else torch.cat([each.reshape(-1) for each in bucket])
        dist.broadcast(flat if flat.dtype in _COMMON_TYPES else flat.view(torch.uint8), 0)
        if dist.get_rank() and not is_in_place:
            parts = flat.split([each.numel() for each in bucket])  # type: ignore[no-untyped-call]
            for tensor, part in zip(bucket, parts, strict=True):
                tensor.data.copy_(part.view(tensor.shape))


def _is_plain_memory(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    # One element is contiguous whatever its stride, but cannot always be viewed as bytes.
    return type(tensor) is Tensor and tensor.is_contiguous() and tensor.numel() > 1 and not is_lazy


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups of one type, each large enough to be worth one message."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in filter(torch.numel, tensors):
        if tensor.nbytes >= _OWN_MESSAGE_BYTES:
            yield [tensor]
            continue
        bucket, size = filling.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())
