"""Noticing replicas that have come to differ, whatever the program did to cause it."""

import torch
from torch import nn

from torchbay.core.messages import warn
from torchbay.distributed.collectives import Collectives

_MOST_STEPS_BETWEEN_CHECKS = 1024
# Machines of different makes may round an optimizer's arithmetic differently.
_TOLERANCE = 1e-5


class DriftCheck:
    """Compares a model across the ranks after steps 1, 2, 4, 8 and so on. It reads the device."""

    def __init__(self, model: nn.Module, collectives: Collectives) -> None:
        self._model, self._collectives = model, collectives
        self._steps, self._next_check = 0, 1

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == self._next_check and not self._has_drifted():
            self._next_check += min(self._steps, _MOST_STEPS_BETWEEN_CHECKS)

    @torch.no_grad()
    def _has_drifted(self) -> bool:
        named = {n: p for n, p in self._model.named_parameters() if p.is_floating_point()}
        if not named:
            return False
        sums = [t.sum(dtype=torch.float32) for each in named.values() for t in (each, each.abs())]
        by_rank = torch.stack(self._collectives.all_gather(torch.stack(sums).cpu().view(-1, 2)))
        spreads = (by_rank.amax(0) - by_rank.amin(0)).amax(1)
        drifted = (spreads > _TOLERANCE * by_rank[0, :, 1]).tolist()
        if names := [name for name, differs in zip(named, drifted, strict=True) if differs]:
            warn(
                f"After {self._steps} step(s), {names[:3]} of the {type(self._model).__name__} "
                "differ between the ranks, which ddp does not repair. Look for code that changes "
                "weights, gradients or the learning rate using one rank's data or random numbers, "
                "and synchronize it with worker.all_reduce or worker.broadcast."
            )
        return bool(names)
