"""Whether a device's results are as near to the CPU's as rounding allows."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs
import torch
from torch import Tensor

Results: TypeAlias = Sequence[Tensor | None]
Conversion: TypeAlias = Callable[[Tensor], Tensor]

#: What a whole computation may be off by, on a chip that multiplies float32 in these formats.
ROUNDED_TOLERANCES = {"TF32": 0.01, "bfloat16": 0.05}
_ROUNDING_STEPS = 4
_LARGEST_MASK = -1e9


@attrs.frozen
class Difference:
    #: As a share of the expected values' size. Infinite where no such figure exists.
    error: float
    #: To follow the result's name.
    detail: str


class Reference:
    """The CPU's results. The costly variants are computed only once a result differs.

    `compute(conversion)` must run on the CPU, with `conversion` applied to each float input.
    """

    def __init__(
        self, compute: Callable[[Conversion], Results], dtype: torch.dtype, *, is_pointwise: bool
    ) -> None:
        self._compute, self._is_pointwise = compute, is_pointwise
        self._epsilon = torch.finfo(dtype).eps
        self._input_sizes: list[Tensor] = []
        self.exact = self._attempt(lambda tensor: tensor)

    @functools.cached_property
    def wide(self) -> Results | None:
        def noting_size(tensor: Tensor) -> Tensor:
            if self._is_pointwise:
                self._input_sizes.append(widen(tensor).abs().nan_to_num(0, 0))
            return widen(tensor)

        return self._attempt(noting_size)

    @functools.cached_property
    def _nudged(self) -> list[Results]:
        generator = torch.Generator().manual_seed(0)

        def nudge(tensor: Tensor) -> Tensor:
            noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64) - 0.5
            return widen(tensor) * (1 + self._epsilon * noise * ~_is_mask(tensor))

        return [each for _ in range(3) if (each := self._attempt(nudge)) is not None]

    @property
    def results(self) -> Results | None:
        """In float64 if the CPU lacks the type, and ``None`` if it cannot run the call at all."""
        return self.wide if self.exact is None else self.exact

    def difference(self, index: int, found: Tensor, tolerance: float) -> Difference | None:
        """How result number `index` is wrong, if it is."""
        wanted = self.results[index] if self.results else None
        if wanted is None:
            return None
        epsilon = max(self._epsilon, torch.finfo(found.dtype).eps if _is_float(found) else 0)
        tolerance = max(tolerance, _ROUNDING_STEPS * epsilon) if epsilon > 1e-6 else tolerance
        plain = measure(found, wanted, tolerance, is_pointwise=self._is_pointwise)
        if plain is None or not self.wide or (wide := self.wide[index]) is None:
            return plain
        # Where terms cancel, no kernel can do better than the rounding of its inputs allows.
        slack: Tensor | float
        if self._is_pointwise:  # Nudging would excuse any result at a step, as in `round`.
            slack = torch.finfo(torch.float32).eps * self._largest_inputs(wide.shape)
        else:
            slack = _ROUNDING_STEPS * max(
                (_spread(each[index], wide) for each in self._nudged), default=0
            )
        return measure(found, wide, tolerance, slack, self._is_pointwise) and plain

    def rounding(self, index: int, found: Tensor, tolerance: float, only: Results) -> str | None:
        """The format in which the inputs in `only` were multiplied, if that explains a result."""
        for name, rounded in _roundings():
            results = self._attempt(functools.partial(_round_among, only, rounded))
            if results and self.wide and (wanted := results[index]) is not None:
                # Chips break ties in different ways, which is a small part of the whole effect.
                slack = _spread(wanted, self.wide[index]) / 4
                if measure(found, wanted, tolerance, slack) is None:
                    return name
        return None

    def _largest_inputs(self, shape: torch.Size) -> Tensor:
        """For each element of a pointwise result, the size of the largest input that went in."""
        largest = torch.zeros(shape, dtype=torch.float64)
        for sizes in self._input_sizes:
            with contextlib.suppress(RuntimeError):  # It belongs to another result of a foreach.
                largest = largest.maximum(sizes.expand(shape))
        return largest

    def _attempt(self, conversion: Conversion) -> Results | None:
        try:
            return self._compute(lambda each: conversion(each) if _is_float(each) else each)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return None  # The callers report this as a call that could not be compared.


def measure(
    found: Tensor,
    wanted: Tensor,
    tolerance: float,
    slack: Tensor | float = 0,
    is_pointwise: bool = False,
) -> Difference | None:
    """The worst element, if it is off by more than `slack` plus `tolerance` of the values' size."""
    if found.shape != wanted.shape:
        shapes = f"{tuple(found.shape)}, where the CPU gives {tuple(wanted.shape)}"
        return Difference(math.inf, f"has the shape {shapes}")
    wanted = wanted.to(found.dtype)
    if torch.equal(found, wanted):
        return None
    if not _is_float(found):
        errors, tolerance = torch.where(found == wanted, 0.0, math.inf), 0
    else:
        ours, theirs = widen(found), widen(wanted)
        sizes = theirs.abs().nan_to_num(0, 0)
        largest = float(sizes.masked_fill(_is_mask(wanted), 0).max())
        # Each result of a pointwise operator stands alone, so a large one excuses no other.
        scale = sizes.clamp(min=min(1, largest) if is_pointwise else largest)
        gaps = (ours - theirs).abs().nan_to_num(math.inf, math.inf)
        is_near = gaps <= slack + torch.finfo(found.dtype).tiny
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan()) | is_near
        errors = torch.where(is_same, 0.0, gaps / scale)
    if (error := float(errors.max())) <= tolerance:
        return None
    place = tuple(int(each) for each in torch.unravel_index(errors.argmax(), errors.shape))
    detail = (
        f"is {_number(found[place])}{f' at {list(place)}' * bool(place)}, where the CPU gives "
        f"{_number(wanted[place])}; {int((errors > tolerance).sum())} of {found.numel()} "
        "values differ"
    )
    if math.isfinite(error):
        detail += (
            f"; the largest relative error is {error:.2g}, and the tolerance is {tolerance:.2g}"
        )
    return Difference(error, detail)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_mask(tensor: Tensor) -> Tensor:
    """Attention masks use huge negative numbers for -inf. They say nothing of the others' size."""
    return widen(tensor).real <= max(_LARGEST_MASK, torch.finfo(tensor.dtype).min / 2)


def _number(element: Tensor) -> str:
    return f"{element.item():.7g}" if _is_float(element) else str(element.item())


def _spread(left: Tensor | None, right: Tensor | None) -> float:
    if left is None or right is None or left.shape != right.shape or not left.numel():
        return 0
    return float((widen(left) - widen(right)).abs().nan_to_num(0, 0).max())


def _roundings() -> Iterator[tuple[str, Conversion]]:
    def to_tf32(half_step: int, tensor: Tensor) -> Tensor:
        return ((tensor.view(torch.int32) + half_step) & ~0x1FFF).view(torch.float32)

    yield "TF32", functools.partial(to_tf32, 0x1000)
    yield "TF32", functools.partial(to_tf32, 0)  # Some kernels cut the low bits off.
    yield "bfloat16", lambda tensor: tensor.bfloat16()


def _round_among(only: Results, rounded: Conversion, tensor: Tensor) -> Tensor:
    is_rounded = tensor.dtype == torch.float32 and any(tensor is each for each in only)
    return widen(rounded(tensor) if is_rounded else tensor)
