"""`compare_with_cpu`: each operator that runs on a device, repeated on the CPU."""

import collections
import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Literal

import attrs
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchbay.core.messages import describe_error, warn
from torchbay.core.options import positive_number
from torchbay.testing.comparison.calls import Call
from torchbay.testing.comparison.dispatch import (
    EXPLICIT,
    IMPLICIT,
    Operator,
    device_of,
    has_subclass,
    has_values,
    is_composite,
    is_repeatable,
    run_composite,
    tensors_by_path,
)

_LIBRARIES = ("torch", "torchbay", "contextlib")


@attrs.frozen(kw_only=True)
class Mismatch:
    """A call of an operator that went wrong on the device."""

    #: As in ``"aten.mm.default"``.
    operator: str
    #: Whether its values differ, the device lacks the kernel, or it raises where the CPU does not.
    kind: Literal["differs", "missing", "raises"]
    #: The shape of each input tensor.
    shapes: tuple[tuple[int, ...], ...]
    #: The type of each input tensor.
    dtypes: tuple[torch.dtype, ...]
    #: The strides of each input tensor.
    strides: tuple[tuple[int, ...], ...]
    #: The largest relative error. It is infinite where there is none, as for a wrong shape.
    error: float
    #: The call with all its arguments, and what went wrong.
    detail: str
    #: The caller's ``file:line``. In a backward pass, the line that started the pass.
    line: str

    def __str__(self) -> str:
        return f"{self.line}: {self.detail}"


@attrs.define
class Comparison:
    """What `compare_with_cpu` has seen so far."""

    #: In order of occurrence. Repeats on one line, with inputs of the same form, are listed once.
    mismatches: list[Mismatch] = attrs.Factory(list)
    #: How many calls of each operator were compared.
    compared: collections.Counter[str] = attrs.Factory(collections.Counter)
    #: The operators that ran but cannot be compared, such as random ones or those the CPU lacks.
    unchecked: set[str] = attrs.Factory(set)
    #: The operators that multiplied float32 in ``"TF32"`` or ``"bfloat16"``, which is allowed.
    rounded: dict[str, str] = attrs.Factory(dict)

    def __str__(self) -> str:
        count = f"{len(self.mismatches)} mismatch(es) in {self.compared.total()} calls"
        lines = [*map(str, self.mismatches), f"{count} of {len(self.compared)} operators"]
        lines += [f"{name} multiplies in {form}" for name, form in self.rounded.items()]
        if self.unchecked:
            lines.append(f"Not compared: {', '.join(sorted(self.unchecked))}")
        return "\n".join(lines)


@contextlib.contextmanager
def compare_with_cpu(tolerance: float = 1e-4) -> Iterator[Comparison]:
    """Repeat on the CPU each operator that the block runs on a device, forward and backward.

    The CPU gets the inputs that the device's kernel got, so an error is reported only for the
    kernel that made it. The code continues with the device's results, or with the CPU's where the
    device raised. `tolerance` is the relative error allowed in a float32 result.
    """
    mode = ComparingMode(positive_number("tolerance", tolerance))
    with mode:
        yield mode.comparison
    if not (mode.comparison.compared or mode.comparison.mismatches):
        warn("compare_with_cpu compared nothing. Move the model and its inputs to the device.")


# torch's dispatch modes have no annotations, hence the ignores.
class ComparingMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """`around(operator)` surrounds each call, with the reading that makes a lazy device run it."""

    _is_inner = False

    def __init__(
        self,
        tolerance: float,
        around: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.comparison = Comparison()
        self._tolerance, self._around = tolerance, around
        self._thread = threading.get_ident()
        self._listed: set[Mismatch] = set()

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if has_subclass(types):
            return NotImplemented  # A subclass goes first, and its parts then come here.
        tensors = list(tensors_by_path(args, kwargs))
        if (device := device_of(args, kwargs)) is None:
            return operator(*args, **kwargs)
        is_below_autograd = self._is_inner or torch.is_inference_mode_enabled()
        if is_below_autograd and is_composite(IMPLICIT, operator, device):
            with self:
                return run_composite(IMPLICIT, operator, args, kwargs)
        with self._around(str(operator)):
            is_dense = all(each.layout == torch.strided and not each.is_meta for each in tensors)
            if has_values(operator) and is_repeatable(operator) and is_dense:
                return self._compare(Call(operator, args, kwargs), device, args, kwargs)
            if has_values(operator):
                self.comparison.unchecked.add(str(operator))
            try:
                return operator(*args, **kwargs)
            except NotImplementedError as error:
                self._record_error(operator, tensors, str(operator), error)
                raise

    def _compare(
        self, call: Call, device: torch.device, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        operator = call.operator
        try:
            result = operator(*args, **kwargs)
            if not call.is_comparable(result):
                self.comparison.unchecked.add(str(operator))
                return result
            judgement = call.judge(result, self._tolerance)  # A lazy device raises only here.
        except Exception as error:
            # Otherwise the caller is at fault, or the CPU has nothing to go on with.
            is_well_placed = all(each.device == device or not each.dim() for each in call.inputs)
            is_missing = isinstance(error, NotImplementedError)
            can_go_on = (
                (is_well_placed or is_missing)
                and not (operator.is_view or isinstance(error, torch.OutOfMemoryError))
                and call.is_defined
                and call.reference.exact is not None
            )
            if (can_go_on or is_missing) and not self._blames_a_part(call, device):
                self._record_error(operator, call.inputs, str(call), error)
            if not can_go_on:
                raise
            return call.stand_in(device)
        self.comparison.compared[str(operator)] += 1
        if judgement.rounding:
            self.comparison.rounded[str(operator)] = judgement.rounding
        if (found := judgement.difference) and not self._blames_a_part(call, device):
            self._record(operator, call.inputs, "differs", found.error, f"{call}: {found.detail}")
        return result

    def _blames_a_part(self, call: Call, device: torch.device) -> bool:
        """Whether an operator inside a composite one is wrong, or rounds. That is then recorded."""
        if not is_composite(EXPLICIT, call.operator, device):
            return False
        inner = _InnerMode(self._tolerance, self._around)
        with contextlib.suppress(RuntimeError):  # Unless a part is blamed, the whole is.
            call.run_parts(inner)
        for mismatch in inner.comparison.mismatches:
            self._list(mismatch)
        self.comparison.rounded |= inner.comparison.rounded
        return bool(inner.comparison.mismatches or inner.comparison.rounded)

    def _record_error(
        self, operator: Operator, inputs: Sequence[torch.Tensor], call: str, error: Exception
    ) -> None:
        said = describe_error(error).splitlines()[0].partition(" This could be because")[0][:300]
        if isinstance(error, NotImplementedError):
            self._record(operator, inputs, "missing", math.inf, f"{call} is missing ({said})")
        else:
            self._record(operator, inputs, "raises", math.inf, f"{call} raised {said}")

    def _record(
        self,
        operator: Operator,
        inputs: Sequence[torch.Tensor],
        kind: Literal["differs", "missing", "raises"],
        error: float,
        detail: str,
    ) -> None:
        mismatch = Mismatch(
            operator=str(operator),
            kind=kind,
            shapes=tuple(tuple(each.shape) for each in inputs),
            dtypes=tuple(each.dtype for each in inputs),
            strides=tuple(each.stride() if each.layout == torch.strided else () for each in inputs),
            error=error,
            detail=detail,
            line=_users_line(inspect.currentframe()),
        )
        self._list(mismatch)

    def _list(self, mismatch: Mismatch) -> None:
        if not mismatch.line:  # Autograd's own threads have no frame of the caller's.
            frames = sys._current_frames()  # noqa: SLF001 - documented, despite its name
            mismatch = attrs.evolve(mismatch, line=_users_line(frames.get(self._thread)))
        if (key := attrs.evolve(mismatch, error=0, detail="")) not in self._listed:
            self._listed.add(key)
            self.comparison.mismatches.append(mismatch)


class _InnerMode(ComparingMode):  # type: ignore[no-untyped-call]
    """Inside a composite operator, where autograd has not taken the implicit ones apart."""

    _is_inner = True


def _users_line(frame: FrameType | None) -> str:
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
