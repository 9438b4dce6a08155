"""One call of an operator, repeated on the CPU, and what torch leaves open about its results."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from torchbay.core.messages import short_repr
from torchbay.distributed.trees import leaves
from torchbay.testing.comparison.differences import (
    Conversion,
    Difference,
    Reference,
    Results,
    type_name,
)
from torchbay.testing.comparison.dispatch import EXPLICIT, Operator, run_composite, tensors_by_path

#: All results but the first are for the device's own backward kernel.
_FIRST_RESULT_ONLY = (
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("_embedding_bag", "_embedding_bag_forward_only", "log_sigmoid_forward", "_ctc_loss"),
    *("nll_loss_forward", "nll_loss2d_forward"),
)
#: Among equal values, these may give the index of any.
_SELECTIONS = ("sort", "topk", "max", "min", "median", "kthvalue", "mode", "cummax", "cummin")
_POOLS = {
    **{f"max_pool{rank}d_with_indices": rank for rank in (2, 3)},
    **{f"adaptive_max_pool{rank}d": rank for rank in (2, 3)},
}
_PRODUCTS = ("mm", "bmm", "mv", "dot", "matmul", "linear", "convolution", "convolution_backward")
_SUMS_OF_PRODUCTS = ("addmm", "addbmm", "baddbmm", "addmv")


def _batch_statistics(given: Mapping[str, Any]) -> dict[str, Tensor]:
    batch, weight, epsilon = given["input"], given["weight"], given["eps"]
    _, mean, invstd = torch.native_batch_norm(batch, weight, None, None, None, True, 0, epsilon)
    return {"save_mean": mean, "save_invstd": invstd}


def _total_weight(given: Mapping[str, Any]) -> dict[str, Tensor]:
    targets = given["target"][given["target"] != given["ignore_index"]]
    weights = torch.ones_like(targets) if given["weight"] is None else given["weight"][targets]
    return {"total_weight": weights.sum().to(given["self"].dtype)}


#: How the CPU gets for itself what a forward kernel saves for these.
_SAVED: dict[str, Callable[[Mapping[str, Any]], dict[str, Tensor]]] = {
    "native_batch_norm_backward": _batch_statistics,
    "log_sigmoid_backward": lambda given: {"buffer": (-given["self"].abs()).exp()},
    "nll_loss_backward": _total_weight,
    "nll_loss2d_backward": _total_weight,
}


@attrs.frozen
class Judgement:
    difference: Difference | None = None
    #: The coarser format in which the device multiplied, if it did.
    rounding: str | None = None


class Call:
    """Make it before the device runs the operator: it copies the inputs to the host."""

    def __init__(
        self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.operator, self._name = operator, operator.overloadpacket.__name__
        self._parameters = operator._schema.arguments  # noqa: SLF001 - torch has no public way to it
        names = [each.name for each in self._parameters]
        self._positional = names[: len(args)]
        self._arguments: dict[str, Any] = {**dict(zip(names, args, strict=False)), **kwargs}
        self.inputs = list({id(each): each for each in tensors_by_path(args, kwargs)}.values())
        self._copies = {id(each): _host_copy(each) for each in self.inputs}
        self._recomputes_saved = False

    @functools.cached_property
    def reference(self) -> Reference:
        """Its results are the operator's, and then the inputs as the operator leaves them."""
        floats = [each.dtype for each in self.inputs if each.is_floating_point()]
        coarsest = max(floats, key=lambda each: torch.finfo(each).eps, default=torch.float32)
        is_pointwise = torch.Tag.pointwise in self.operator.tags or "_foreach_" in self._name
        return Reference(self._results, coarsest, is_pointwise=is_pointwise)

    @property
    def is_defined(self) -> bool:
        """Writing to an expanded tensor is not."""
        return not any(
            stride == 0 and size > 1
            for each in self._written()
            for size, stride in zip(each.shape, each.stride(), strict=True)
        )

    def is_comparable(self, result: object) -> bool:
        is_dense = all(each.layout == torch.strided for each in tensors_by_path([result], {}))
        is_ordered = self._name != "topk" or self._arguments.get("sorted", True)
        return is_dense and is_ordered and self.is_defined and self.reference.results is not None

    def judge(self, result: object, tolerance: float) -> Judgement:
        judgement = self._judge(result, tolerance)
        if judgement.difference and self._name in _SAVED:
            # What the forward kernel saved may be in a form of the device's own.
            self._recomputes_saved = True
            del self.reference
            if self.reference.results and not self._judge(result, tolerance).difference:
                return Judgement()
        return judgement

    def _judge(self, result: object, tolerance: float) -> Judgement:
        outputs = [_as_tensor(each) for each in leaves(result)]
        expected = self.reference.results or ()
        if len(expected) != len(outputs) + len(self.inputs):
            detail = f"it gives {len(outputs)} results, which is not as many as on the CPU"
            return Judgement(Difference(math.inf, detail))
        rounding = None
        for index, name, tensor in self._to_judge(outputs):
            found, wanted = tensor.cpu(), expected[index]
            # Only the first: devices keep saved statistics in types of their own.
            dtype = (
                wanted.dtype if index == 0 and self.reference.exact and wanted is not None else None
            )
            if dtype not in (None, found.dtype):
                types = f"{found.dtype}, where the CPU gives {dtype}"
                return Judgement(Difference(math.inf, f"{name} is {types}"))
            difference = self.reference.difference(index, found, tolerance)
            if difference is None or (index == 1 and self._is_a_tie(found, expected[0])):
                continue
            if index >= len(outputs) and self._aliases_a_written_input(tensor):
                continue
            factors = self._factors()
            rounding = (
                self.reference.rounding(index, found, tolerance, factors) if factors else None
            )
            if rounding is None:
                return Judgement(Difference(difference.error, f"{name} {difference.detail}"))
        return Judgement(rounding=rounding)

    def stand_in(self, device: torch.device) -> object:
        """Do on the CPU what the device could not, and leave the results on the device."""
        result, hosted = self._run(lambda tensor: tensor)
        for tensor in self._written():
            tensor.copy_(hosted[id(tensor)])
        originals = {id(hosted[id(each)]): each for each in self.inputs}
        return _map(lambda host: originals.get(id(host), host).to(device), result)

    def run_parts(self, mode: contextlib.AbstractContextManager[object]) -> None:
        """Run a composite again, so that `mode` sees the operators that it is built from."""
        fresh = {
            id(each): self._copies[id(each)].to(each.device, copy=True) for each in self._written()
        }
        arguments = {
            name: _map(lambda tensor: fresh.get(id(tensor), tensor), value)
            for name, value in self._arguments.items()
        }
        args = [arguments.pop(name) for name in self._positional]
        with mode:
            run_composite(EXPLICIT, self.operator, args, arguments)

    def __str__(self) -> str:
        shown = [
            _show(value) if name in self._positional else f"{name}={_show(value)}"
            for name, value in self._arguments.items()
        ]
        return f"{self.operator}({', '.join(shown)})"

    def _written(self) -> Iterator[Tensor]:
        names = [each.name for each in self._parameters if each.is_write]
        return tensors_by_path([self._arguments.get(name) for name in names], {})

    def _aliases_a_written_input(self, tensor: Tensor) -> bool:
        """As in ``p.data.add_(p.data)``. The host's copies share no memory, so only one changes."""
        written = {id(each): each for each in self._written()}
        return id(tensor) not in written and any(
            each.untyped_storage() is tensor.untyped_storage() for each in written.values()
        )

    def _run(self, conversion: Conversion) -> tuple[object, dict[int, Tensor]]:
        hosted = {key: conversion(each).clone() for key, each in self._copies.items()}
        arguments: dict[str, Any] = {
            name: torch.device("cpu")
            if isinstance(value, torch.device)
            else _map(lambda tensor: hosted[id(tensor)], value)
            for name, value in self._arguments.items()
        }
        if self._recomputes_saved:
            arguments |= _SAVED[self._name](arguments)
        args = [arguments.pop(name) for name in self._positional]
        return self.operator(*args, **arguments), hosted

    def _results(self, conversion: Conversion) -> Results:
        result, hosted = self._run(conversion)
        return [*map(_as_tensor, leaves(result)), *hosted.values()]

    def _to_judge(self, outputs: Results) -> Iterator[tuple[int, str, Tensor]]:
        public = outputs[:1] if self._name in _FIRST_RESULT_ONLY else outputs
        wanted = self._arguments.get("output_mask") or [True] * len(public)
        for index, (output, is_wanted) in enumerate(zip(public, wanted, strict=False)):
            if output is not None and is_wanted:
                yield index, f"result {index}" if len(outputs) > 1 else "the result", output
        # Inputs too, because a kernel may overwrite one that it should only read.
        for index, tensor in enumerate(() if self.operator.is_view else self.inputs):
            if not any(tensor is each for each in outputs):
                yield len(outputs) + index, f"afterwards, input {index}", tensor

    def _is_a_tie(self, indices: Tensor, values: Tensor | None) -> bool:
        is_selection = self._name in _SELECTIONS and not self._arguments.get("stable")
        if values is None or not (is_selection or self._name in _POOLS):
            return False
        source, dim = self._copies[id(self.inputs[0])], self._arguments.get("dim", -1)
        if indices.shape != values.shape or indices.dtype != torch.int64:
            return False
        if rank := _POOLS.get(self._name):
            source, indices = source.flatten(-rank), indices.flatten(-rank)
        elif indices.dim() < source.dim():
            indices = indices.unsqueeze(dim)
        if not 0 <= indices.min() <= indices.max() < source.size(dim):
            return False
        chosen = source.gather(dim, indices).reshape(values.shape).to(values.dtype)
        return torch.allclose(chosen, values, 0, 0, equal_nan=True)

    def _factors(self) -> list[Tensor]:
        """The host copies of the inputs that go into a matrix unit."""
        if self._name.rstrip("_") not in (*_PRODUCTS, *_SUMS_OF_PRODUCTS):
            return []
        added = "bias" if self._name in _PRODUCTS else "self"
        factors = [value for name, value in self._arguments.items() if name != added]
        return [self._copies[id(each)] for each in tensors_by_path(factors, {})]


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_cpu else tensor.cpu()


def _map(function: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, list | tuple):
        return type(value)(_map(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


def _as_tensor(value: object) -> Tensor | None:
    if isinstance(value, int | float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value if isinstance(value, Tensor) else None


def _show(value: object) -> str:
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        return f"[{', '.join([*map(_show, value[:3]), *['...'] * (len(value) > 3)])}]"
    if not isinstance(value, Tensor):
        return short_repr(value)
    strides = "" if value.is_contiguous() else f" strides {value.stride()}"
    offset = f" offset {value.storage_offset()}" if value.storage_offset() else ""
    return f"{type_name(value.dtype)}{list(value.shape)}{strides}{offset}"
