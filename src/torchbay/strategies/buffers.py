"""Keeping a model's buffers, such as running statistics, equal to rank 0's."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import broadcast_from_main, is_dense


class BufferSync:
    """Each rank keeps its own caches, such as a rotary table that grows with the batch.

    A cache is a buffer whose shape differs from rank 0's, or one outside the state dict that the
    model has replaced.
    """

    def __init__(self, model: nn.Module, collectives: Collectives) -> None:
        self._collectives = collectives
        # Ranks must agree on which buffers exist without asking, or a model with none would pay.
        self._slots = dict(_slots(model))

    def __call__(self) -> None:
        if not self._slots or self._collectives.world_size == 1:
            return
        device, own = self._collectives.device, {}
        for at, ((module, name), original) in enumerate(self._slots.items()):
            buffer = module._buffers.get(name)  # noqa: SLF001
            is_cache = buffer is not original and name in module._non_persistent_buffers_set  # noqa: SLF001
            if buffer is None or is_cache or buffer.device.type != device.type:
                continue
            if is_dense(buffer):
                own[at] = buffer
        layout = {at: (each.shape, each.dtype) for at, each in own.items()}
        broadcast_from_main(
            [
                own[at]
                if layout.get(at) == (shape, dtype)
                else torch.empty(shape, dtype=dtype, device=device)
                for at, (shape, dtype) in self._collectives.broadcast(layout).items()
            ]
        )


def _slots(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor | None]]:
    for module in model.modules():
        for name, buffer in module._buffers.items():  # noqa: SLF001 - buffers() skips None
            yield (module, name), buffer
