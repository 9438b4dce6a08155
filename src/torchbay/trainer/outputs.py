"""What a step returns: its loss, other means, and perhaps a row for each sample."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

from torch import Tensor

from torchbay.core.messages import short_repr
from torchbay.errors import ContractError

# object, because a TypedDict is a mapping of nothing narrower.
StepOutput: TypeAlias = Tensor | Mapping[str, object]


def means_of(output: object, *, has_rows: bool = False) -> Mapping[str, object]:
    """The entries that are means over the batch. With `has_rows`, others are left out."""
    if isinstance(output, Tensor):
        return {"loss": output}
    if not isinstance(output, Mapping):
        raise ContractError(
            f"The step function returned {type(output).__name__}, but it must return the loss as "
            "a tensor, or a mapping with 'loss' and other scalars."
        )
    if type(output) is not dict and dataclasses.is_dataclass(type(output)):
        # A model's own output, as Hugging Face's, has logits and caches beside its losses.
        return {
            name: value
            for name, value in output.items()
            if isinstance(value, Tensor) and not _is_rows(name, value)
        }
    if has_rows:
        return {name: value for name, value in output.items() if not _is_rows(name, value)}
    return output


def rows_of(output: object) -> dict[str, object]:
    """The entries that have a row for each sample."""
    entries = output.items() if isinstance(output, Mapping) else ()
    return {name: value for name, value in entries if _is_rows(name, value)}


def loss_of(metrics: Mapping[str, object]) -> Tensor:
    loss = metrics.get("loss")
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss
    if "loss" not in metrics:
        problem = f"returned the keys {short_repr(list(metrics))} and no 'loss'"
    elif not isinstance(loss, Tensor) or not loss.requires_grad:
        problem = f"returned a loss that has no gradient ({short_repr(loss)})"
    else:
        problem = f"returned a loss of shape {tuple(loss.shape)}"
    raise ContractError(
        f"The step function {problem}. Return the batch's mean loss as a scalar tensor that was "
        "computed from the model, alone or under the key 'loss'."
    )


def _is_rows(name: str, value: object) -> bool:
    return name != "loss" and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0)
