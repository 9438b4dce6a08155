"""Which parts of a model are in train mode, and which in eval mode."""

import contextlib
from collections.abc import Iterator

from torch import nn


def start_training(model: nn.Module) -> None:
    """Put the model in train mode, except frozen parts that the user has put in eval mode."""
    kept = [(each, each.training) for part in _frozen_parts(model) for each in part.modules()]
    model.train()
    for module, was_training in kept:
        module.training = was_training


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def _frozen_parts(model: nn.Module) -> Iterator[nn.Module]:
    """A pretrained backbone arrives in eval mode too, but it has trainable weights."""
    for parent in model.modules():
        for part in parent.children() if parent.training else ():
            if not part.training and not any(map(_has_weights_to_train, part.modules())):
                yield part


def _has_weights_to_train(layer: nn.Module) -> bool:
    """Norm layers are left out: their statistics are often frozen while their weights learn."""
    # By name, because libraries derive their own norm layers from nn.Module.
    is_norm = any("Norm" in kind.__name__ for kind in type(layer).__mro__)
    return not is_norm and any(each.requires_grad for each in layer.parameters(recurse=False))
