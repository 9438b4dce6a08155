"""One call of an operator, repeated on the CPU, and what torch leaves open about its results."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    measure,
    type_name,
)
from torchbay.testing.comparison.dispatch import (
    EXPLICIT,
    Operator,
    is_on,
    map_argument,
    map_arguments,
    run_composite,
    tensors_in,
    written,
)
from torchbay.testing.comparison.saved import FIRST_RESULT_ONLY, saved_forms

#: Among equal values, these may give the index of any.
_SELECTIONS = ("sort", "topk", "max", "min", "median", "kthvalue", "mode", "cummax", "cummin")
_POOLS = {
    **{f"max_pool{rank}d_with_indices": rank for rank in (2, 3)},
    **{f"adaptive_max_pool{rank}d": rank for rank in (2, 3)},
}
_PRODUCTS = ("mm", "bmm", "mv", "dot", "matmul", "linear", "convolution", "convolution_backward")
_SUMS_OF_PRODUCTS = ("addmm", "addbmm", "baddbmm", "addmv")


@attrs.frozen
class Judgement:
    difference: Difference | None = None
    #: The coarser format in which the device multiplied, if it did.
    rounding: str | None = None
    #: Whether the difference is the device that a result is on.
    is_misplaced: bool = False


class Call:
    """Make it before the device runs the operator: it copies the inputs to the host."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        epsilons: Collection[float],
    ) -> None:
        """`epsilons` are those that norms have had so far. Their backward kernels are not told."""
        self.operator, self._name = operator, operator.overloadpacket.__name__
        self._args, self._kwargs = args, kwargs
        names = [each.name for each in operator._schema.arguments]  # noqa: SLF001 - no public way
        self._positional = names[: len(args)]
        self.arguments: dict[str, Any] = {**dict(zip(names, args, strict=False)), **kwargs}
        self.inputs = list({id(each): each for each in tensors_in(args, kwargs)}.values())
        self._written = written(operator, args, kwargs)
        self._copies = {id(each): _host_copy(each) for each in self.inputs}
        self._form, *self._other_forms = saved_forms(self._name, self.arguments, epsilons)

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
            for each in self._written
            for size, stride in zip(each.shape, each.stride(), strict=True)
        )

    def is_comparable(self, result: object) -> bool:
        is_dense = all(each.layout == torch.strided for each in tensors_in([result], {}))
        is_ordered = self._name != "topk" or self.arguments.get("sorted", True)
        return is_dense and is_ordered and self.is_defined and self.reference.results is not None

    def judge(self, result: object, device: torch.device, tolerance: float) -> Judgement:
        if stray := self._stray(result, device):
            return Judgement(Difference(math.inf, stray), is_misplaced=True)
        judgement = self._judge(result, tolerance)
        for form in self._other_forms if judgement.difference else ():
            self._form = form
            del self.reference
            if self.reference.results and not self._judge(result, tolerance).difference:
                return Judgement()
        return judgement

    def _stray(self, result: object, device: torch.device) -> str | None:
        """Which result is on a device where it should not be, if one is."""
        target = torch.device(self.arguments.get("device") or device)
        places = [target, *(each.device for each in self.inputs if each.dim())]
        outputs = [each if isinstance(each, Tensor) else None for each in leaves(result)]
        for _, name, tensor in self._public(outputs):
            is_input = any(tensor is each for each in self.inputs)
            if not (is_input or any(is_on(tensor, each) for each in places)):
                return f"{name} is on {tensor.device}, not on {target}"
        return None

    def _judge(self, result: object, tolerance: float) -> Judgement:
        outputs = [_as_tensor(each) for each in leaves(result)]
        expected = self.reference.results or ()
        if len(expected) != len(outputs) + len(self.inputs):
            detail = f"it gives {len(outputs)} results, which is not as many as on the CPU"
            return Judgement(Difference(math.inf, detail))
        rounding = None
        for index, name, tensor in self._to_judge(outputs):
            found, wanted = tensor.cpu(), expected[index]
            # Devices differ in the type of a half's second result, such as a weight's gradient.
            is_fixed = self.reference.exact and (index == 0 or not found.is_floating_point())
            if is_fixed and wanted is not None and wanted.dtype != found.dtype:
                types = f"{found.dtype}, where the CPU gives {wanted.dtype}"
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
        for tensor in self._written:
            tensor.copy_(hosted[id(tensor)])
        originals = {id(hosted[id(each)]): each for each in self.inputs}
        return map_argument(lambda host: originals.get(id(host), host).to(device), result)

    def run_parts(self, mode: contextlib.AbstractContextManager[object]) -> None:
        """Run a composite again, so that `mode` sees the operators that it is built from."""
        fresh = {
            id(each): self._copies[id(each)].to(each.device, copy=True) for each in self._written
        }
        args, kwargs = map_arguments(
            lambda each: fresh.get(id(each), each), self._args, self._kwargs
        )
        with mode:
            run_composite(EXPLICIT, self.operator, args, kwargs)

    def __str__(self) -> str:
        shown = [
            _show(value) if name in self._positional else f"{name}={_show(value)}"
            for name, value in self.arguments.items()
        ]
        return f"{self.operator}({', '.join(shown)})"

    def _aliases_a_written_input(self, tensor: Tensor) -> bool:
        """As in ``p.data.add_(p.data)``. It goes by values, as a device may show no storage."""
        return any(
            not measure(self._copies[id(each)], self._copies[id(tensor)], 0)
            and not measure(each.cpu(), tensor.cpu(), 0)
            for each in self._written
        ) and not any(each is tensor for each in self._written)

    def _run(self, conversion: Conversion) -> tuple[object, dict[int, Tensor]]:
        hosted = {key: conversion(each).clone() for key, each in self._copies.items()}
        arguments: dict[str, Any] = {
            name: torch.device("cpu")
            if isinstance(value, torch.device)
            else map_argument(lambda tensor: hosted[id(tensor)], value)
            for name, value in self.arguments.items()
        }
        arguments |= self._form(arguments)
        args = [arguments.pop(name) for name in self._positional]
        return self.operator(*args, **arguments), hosted

    def _results(self, conversion: Conversion) -> Results:
        result, hosted = self._run(conversion)
        return [*map(_as_tensor, leaves(result)), *hosted.values()]

    def _public(self, outputs: Results) -> Iterator[tuple[int, str, Tensor]]:
        public = outputs[:1] if self._name in FIRST_RESULT_ONLY else outputs
        wanted = self.arguments.get("output_mask") or [True] * len(public)
        for index, (output, is_wanted) in enumerate(zip(public, wanted, strict=False)):
            if output is not None and is_wanted:
                yield index, f"result {index}" if len(outputs) > 1 else "the result", output

    def _to_judge(self, outputs: Results) -> Iterator[tuple[int, str, Tensor]]:
        yield from self._public(outputs)
        # Inputs too, because a kernel may overwrite one that it should only read.
        for index, tensor in enumerate(() if self.operator.is_view else self.inputs):
            if not any(tensor is each for each in outputs):
                yield len(outputs) + index, f"afterwards, input {index}", tensor

    def _is_a_tie(self, indices: Tensor, values: Tensor | None) -> bool:
        is_selection = self._name in _SELECTIONS and not self.arguments.get("stable")
        if values is None or not (is_selection or self._name in _POOLS):
            return False
        source, dim = self._copies[id(self.inputs[0])], self.arguments.get("dim", -1)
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
        factors = [value for name, value in self.arguments.items() if name != added]
        return [self._copies[id(each)] for each in tensors_in(factors, {})]


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_cpu else tensor.cpu()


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
