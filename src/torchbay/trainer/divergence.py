"""Noticing that training has diverged, before the weights are saved or handed back."""

import torch
from torch import Tensor, nn

from torchbay.distributed.dtensors import is_sharded
from torchbay.engine.worker import Worker
from torchbay.errors import TorchbayError


class DivergenceCheck:
    def __init__(self, worker: Worker, model: nn.Module) -> None:
        self._worker, self._model = worker, model
        self._allowed: set[str] = set()

    def start(self) -> None:
        """Allow what is not finite by design, such as a mask of minus infinity."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        self._allowed = {
            name
            for name, tensor in self._not_finite().items()
            if name not in parameters or not tensor.isnan().any()
        }

    def require_finite(self, step: int) -> None:
        """It reads from the device once. If any rank has diverged, all raise."""
        own = [name for name in self._not_finite() if name not in self._allowed]
        if names := [name for theirs in self._worker.all_gather(own[:1]) for name in theirs]:
            raise TorchbayError(
                f"Training has diverged: after step {step}, {names[0]} holds NaN or infinity. "
                "These weights were not saved, so any earlier checkpoint is intact. Look for a "
                "bad batch, lower the learning rate, or set gradient_clip_val."
            )

    @torch.no_grad()
    def _not_finite(self) -> dict[str, Tensor]:
        # Not the parameters: under some strategies only the state dict has their values.
        state = self._model.state_dict()
        tensors = {
            name: each.to_local() if is_sharded(each) else each
            for name, each in state.items()
            if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and not each.is_meta
            if each.layout == torch.strided and each.dtype in _CHECKED and not each.is_nested
        }
        device = self._worker.device
        # A finite sum has only finite terms, and takes a twentieth of the time of asking each.
        flags = [each.sum().isfinite().to(device) for each in tensors.values()]
        are_finite = torch.stack(flags).tolist() if flags else []
        return {
            name: each
            for (name, each), is_finite in zip(tensors.items(), are_finite, strict=True)
            if not (is_finite or each.isfinite().all())
        }


# Not the 8-bit types, which lack the operators and are not trained.
_CHECKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
