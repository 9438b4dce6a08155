"""What a forward kernel saves for its backward kernel, in a form of the device's own."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

# Any: each operator has arguments of its own.
Arguments: TypeAlias = Mapping[str, Any]
#: From a backward kernel's arguments on the host, those that the CPU's kernel gets in their place.
Form: TypeAlias = Callable[[Arguments], dict[str, Tensor]]

#: All results but the first are for the device's own backward kernel.
FIRST_RESULT_ONLY = (
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_weight_norm_interface"),
    *("_embedding_bag", "_embedding_bag_forward_only", "log_sigmoid_forward", "_ctc_loss"),
    *("nll_loss_forward", "nll_loss2d_forward", "_scaled_dot_product_flash_attention_for_cpu"),
)


def saved_forms(name: str, given: Arguments, epsilons: Collection[float]) -> list[Form]:
    """The readings under which a kernel may be right: the CPU's own, and then the device's.

    The second keeps a backward kernel from being blamed for what a wrong forward kernel saved.
    """
    if name in _NORMS:
        statistics, count = _NORMS[name]
        own: list[Form] = [functools.partial(statistics, epsilon=each) for each in epsilons]
        # The CPU's kernels do not look at the size before they read.
        fits = given["mean"].numel() == given["rstd"].numel() == count(given)
        return [*own, _as_given] if fits else own or [_unreadable]
    if name == "native_batch_norm_backward" and given["train"]:
        saved = given["save_mean"], given["save_invstd"]
        fits = all(each is not None and each.numel() == given["input"].size(1) for each in saved)
        return [_batch_statistics, *[_as_given] * fits]
    return [_OTHERS[name], _as_given] if name in _OTHERS else [_as_given]


def _as_given(given: Arguments) -> dict[str, Tensor]:
    return {}


def _unreadable(given: Arguments) -> dict[str, Tensor]:
    raise ValueError("The CPU cannot read these statistics, and has not seen the forward pass.")


def _batch_statistics(given: Arguments) -> dict[str, Tensor]:
    batch, weight, epsilon = given["input"], given["weight"], given["eps"]
    _, mean, invstd = torch.native_batch_norm(batch, weight, None, None, None, True, 0, epsilon)
    return {"save_mean": mean, "save_invstd": invstd}


def _layer_statistics(given: Arguments, epsilon: float) -> dict[str, Tensor]:
    batch, shape = given["input"], given["normalized_shape"]
    _, mean, rstd = torch.native_layer_norm(batch, shape, given["weight"], given["bias"], epsilon)
    return {"mean": mean, "rstd": rstd}


def _group_statistics(given: Arguments, epsilon: float) -> dict[str, Tensor]:
    count, channels, area, groups = (given[each] for each in ("N", "C", "HxW", "group"))
    batch, weight = given["input"].contiguous(), given["weight"]
    found = torch.native_group_norm(batch, weight, None, count, channels, area, groups, epsilon)
    return {"mean": found[1], "rstd": found[2]}


def _total_weight(given: Arguments) -> dict[str, Tensor]:
    targets = given["target"][given["target"] != given["ignore_index"]]
    weights = torch.ones_like(targets) if given["weight"] is None else given["weight"][targets]
    return {"total_weight": weights.sum().to(given["self"].dtype)}


#: How the CPU gets the statistics for itself, and how many there are.
_NORMS: dict[str, tuple[Callable[..., dict[str, Tensor]], Callable[[Arguments], int]]] = {
    "native_layer_norm_backward": (
        _layer_statistics,
        lambda given: math.prod(given["input"].shape[: -len(given["normalized_shape"])]),
    ),
    "native_group_norm_backward": (_group_statistics, lambda given: given["N"] * given["group"]),
}
_OTHERS: dict[str, Form] = {
    "log_sigmoid_backward": lambda given: {"buffer": (-given["self"].abs()).exp()},
    "nll_loss_backward": _total_weight,
    "nll_loss2d_backward": _total_weight,
}
