"""Noticing replicas that have come to differ, whatever the program did to cause it."""

import torch
from torch import Tensor, nn

from torchbay.distributed.collectives import Collectives
from torchbay.errors import MisconfigurationException

_MOST_STEPS_BETWEEN_CHECKS = 1024
# Machines of different makes may round an optimizer's arithmetic differently.
_TOLERANCE = 1e-5
# On the host, a temporary of this many elements stays in the cache.
_CHUNK = 2**16
# Stands for a sum that is not finite, which no comparison would show to differ.
_HUGE = 1e37


class DriftCheck:
    """Compares a model across the ranks after steps 1, 2, 4, 8 and so on. It reads the device."""

    def __init__(self, model: nn.Module, collectives: Collectives) -> None:
        self._model, self._collectives = model, collectives
        self._steps, self._next_check = 0, 1

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == self._next_check:
            self._compare()
            self._next_check += min(self._steps, _MOST_STEPS_BETWEEN_CHECKS)

    @torch.no_grad()
    def _compare(self) -> None:
        named = {n: p for n, p in self._model.named_parameters() if p.is_floating_point()}
        if not named:
            return
        own = torch.stack([_sums(each) for each in named.values()]).cpu()
        own = own.nan_to_num(_HUGE, _HUGE, -_HUGE)
        highest, negated_lowest = self._collectives.all_reduce(torch.stack([own, -own]), "max")
        drifted = ((highest + negated_lowest).amax(1) > _TOLERANCE * highest[:, 1]).tolist()
        if names := [name for name, differs in zip(named, drifted, strict=True) if differs]:
            raise MisconfigurationException(
                f"After {self._steps} step(s), {names[:3]} of the {type(self._model).__name__} "
                "differ between the ranks, which ddp does not repair. Look for code that changes "
                "weights, gradients or the learning rate using one rank's data or random numbers, "
                "and synchronize it with worker.all_reduce or worker.broadcast."
            )


def _sums(parameter: Tensor) -> Tensor:
    """The sum of its values, and that of their magnitudes."""
    is_chunked = parameter.is_cpu and parameter.layout == torch.strided
    chunks = torch.split(parameter.reshape(-1), _CHUNK) if is_chunked else [parameter]
    sums = [t.sum(dtype=torch.float32) for each in chunks for t in (each, each.abs())]
    return torch.stack(sums).view(-1, 2).sum(0)
