"""Letting a model whose weights are gathered in 16 bits compute in the types of autocast."""

import torch
from torch import Tensor, nn

LOW_PRECISIONS = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def keep_autocast_types(model: nn.Module, low: torch.dtype, kind: str) -> None:
    """Autocast narrows the weights of matmuls and convolutions. Widen the others again.

    Those are the vectors of norm layers, what embeddings give, and everything outside autocast.
    """
    for module in model.modules():
        dtypes = {name: each.dtype for name, each in module.named_parameters(recurse=False)}
        if dtypes:
            has_matrix = any(each.ndim > 1 for each in module.parameters(recurse=False))
            widening = _Widening(dtypes, has_matrix, low, kind)
            module.register_forward_pre_hook(widening.enter)
            module.register_forward_hook(widening.leave, always_call=True)


class _Widening:
    def __init__(
        self, dtypes: dict[str, torch.dtype], has_matrix: bool, low: torch.dtype, kind: str
    ) -> None:
        self._dtypes, self._has_matrix, self._low, self._kind = dtypes, has_matrix, low, kind

    def enter(self, module: nn.Module, inputs: object) -> None:
        if self._has_matrix and torch.is_autocast_enabled(self._kind):
            return
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dtype == self._low and name in self._dtypes:
                # An instance attribute hides the parameter, which FSDP manages.
                vars(module)[name] = parameter.to(self._dtypes[name])

    def leave(self, module: nn.Module, inputs: object, output: object) -> object:
        for name in self._dtypes:
            vars(module).pop(name, None)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and isinstance(output, Tensor):
            return output.to(self._dtypes.get("weight", output.dtype))
        return None
