"""`compare_with_cpu`: each operator that runs on a device, repeated on the CPU."""

import collections
import contextlib
import inspect
import math
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Literal

import attrs
import torch

from torchbay.core.messages import describe_error
from torchbay.core.options import positive_number
from torchbay.errors import MisconfigurationException
from torchbay.testing.comparison.calls import Call
from torchbay.testing.comparison.dispatch import (
    EXPLICIT,
    IMPLICIT,
    DeviceMode,
    Operator,
    has_values,
    is_composite,
    is_repeatable,
    map_argument,
    run_composite,
    tensor_class,
    tensors_in,
)
from torchbay.testing.comparison.routes import falls_back

_LIBRARIES = ("torch", "torchbay", "contextlib")
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts")), "<frozen")
#: Beyond this environment's own, as in one that it inherits from, or in the user's site.
_PACKAGE_FOLDERS = re.compile(r"[/\\](site|dist)-packages[/\\]")
_MOST_EPSILONS = 8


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
    #: The operators that ran through the device's catch-all fallback, with the caller's lines.
    fallbacks: dict[str, list[str]] = attrs.Factory(dict)
    #: The operators that are known to have run in the device's own kernels.
    native: set[str] = attrs.Factory(set)

    @property
    def wrong(self) -> dict[str, list[str]]:
        """The operators that differed or raised, with the caller's lines."""
        return _lines_by_operator([each for each in self.mismatches if each.kind != "missing"])

    @property
    def missing(self) -> dict[str, list[str]]:
        """The operators that the device lacks, with the caller's lines."""
        return _lines_by_operator([each for each in self.mismatches if each.kind == "missing"])

    def __str__(self) -> str:
        count = f"{len(self.mismatches)} mismatch(es) in {self.compared.total()} calls"
        lines = [*map(str, self.mismatches), f"{count} of {len(self.compared)} operators"]
        lines += [f"{name} multiplies in {form}" for name, form in self.rounded.items()]
        lines += [
            f"{', '.join(places)}: {name} ran through a fallback"
            for name, places in self.fallbacks.items()
        ]
        if self.unchecked:
            lines.append(f"Not compared: {', '.join(sorted(self.unchecked))}")
        return "\n".join(lines)


@contextlib.contextmanager
def compare_with_cpu(tolerance: float = 1e-4) -> Iterator[Comparison]:
    """Repeat on the CPU each operator that the block runs on a device, forward and backward.

    The CPU gets the inputs that the device's kernel got, so an error is reported only for the
    kernel that made it. The code continues with the device's results, or with the CPU's where the
    device raised. `tolerance` is the relative error allowed in a float32 result.

    An error is still raised for a view, for an operator that cannot be compared, and when the
    device is out of memory. ``as_strided`` and calls that only allocate are not compared.

    It raises `MisconfigurationException` if the block ends and nothing was compared.
    """
    mode = ComparingMode(positive_number("tolerance", tolerance))
    with mode:
        yield mode.comparison
    if not (mode.comparison.compared or mode.comparison.mismatches):
        raise MisconfigurationException(
            "compare_with_cpu compared nothing, because the block ran no operator on a device that "
            "the CPU can repeat. Move the model and its inputs to a device other than the CPU."
        )


def is_absence(error: BaseException) -> bool:
    """Whether an error says that a kernel is not there. Many say so in a RuntimeError."""
    return isinstance(error, NotImplementedError) or bool(
        re.search(r"not (yet |currently )?implemented", str(error), re.IGNORECASE)
    )


class ComparingMode(DeviceMode):  # type: ignore[no-untyped-call]  # as for its base
    """`around(operator)` surrounds each call, with the reading that makes a lazy device run it."""

    #: Inside a composite operator, autograd has not taken the implicit ones apart.
    _is_inner = False

    def __init__(
        self,
        tolerance: float,
        around: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        routes: dict[Operator, bool | None] | None = None,
    ) -> None:
        """Modes that share `routes` find out only once whether an operator falls back."""
        super().__init__()
        self.comparison = Comparison()
        #: The kinds of device on which a call has made or read values.
        self.device_types: set[str] = set()
        self._tolerance, self._around = tolerance, around
        self._thread = threading.get_ident()
        self._listed: set[Mismatch] = set()
        self._routes = {} if routes is None else routes
        self._epsilons: collections.deque[float] = collections.deque(maxlen=_MOST_EPSILONS)

    def on_device(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        is_below_autograd = self._is_inner or torch.is_inference_mode_enabled()
        if is_below_autograd and is_composite(IMPLICIT, operator, device):
            with self:
                return run_composite(IMPLICIT, operator, args, kwargs)
        with self._around(str(operator)):
            tensors = list(tensors_in(args, kwargs))
            if has_values(operator):
                self.device_types.add(device.type)
            is_dense = all(each.layout == torch.strided and not each.is_meta for each in tensors)
            if has_values(operator) and is_repeatable(operator) and is_dense:
                result = self._compare(operator, device, args, kwargs)
            else:
                result = self._run_unchecked(operator, tensors, args, kwargs)
            if has_values(operator) and is_dense and not self._is_inner:
                self._note_route(operator, device, args, kwargs)
            return result

    def _run_unchecked(
        self,
        operator: Operator,
        tensors: Sequence[torch.Tensor],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if has_values(operator):
            self.comparison.unchecked.add(str(operator))
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            if is_absence(error):
                self._record_error(operator, tensors, str(operator), error)
            raise

    def _compare(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        call = Call(operator, args, kwargs, self._epsilons)
        if (epsilon := call.arguments.get("eps")) is not None and epsilon not in self._epsilons:
            self._epsilons.appendleft(epsilon)
        try:
            result = operator(*args, **kwargs)
            if not call.is_comparable(result):
                self.comparison.unchecked.add(str(operator))
                return result
            # A lazy device raises only here.
            judgement = call.judge(result, device, self._tolerance)
        except Exception as error:
            # Otherwise the caller is at fault, or the CPU has nothing to go on with.
            is_well_placed = all(each.device == device or not each.dim() for each in call.inputs)
            is_missing = is_absence(error)
            can_go_on = (
                (is_well_placed or is_missing)
                and not (operator.is_view or isinstance(error, torch.OutOfMemoryError))
                and call.is_defined
                and call.reference.exact is not None
            )
            # A RuntimeError of that wording may be the caller's, who chose a type that none has.
            is_blamed = can_go_on or isinstance(error, NotImplementedError)
            if is_blamed and not self._blames_a_part(call, device):
                self._record_error(operator, call.inputs, str(call), error)
            if not can_go_on:
                raise
            return call.stand_in(device)
        self.comparison.compared[str(operator)] += 1
        if judgement.rounding:
            self.comparison.rounded[str(operator)] = judgement.rounding
        if (found := judgement.difference) and not self._blames_a_part(call, device):
            self._record(operator, call.inputs, "differs", found.error, f"{call}: {found.detail}")
        if judgement.is_misplaced:  # Or the next operator would be blamed.
            return map_argument(lambda tensor: tensor.to(device), result)
        return result

    def _note_route(
        self,
        operator: Operator,
        device: torch.device,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        name = str(operator)
        if operator not in self._routes:
            is_missing = name in self.comparison.missing
            self._routes[operator] = (
                None if is_missing else falls_back(operator, device, args, kwargs)
            )
        if self._routes[operator]:
            lines = self.comparison.fallbacks.setdefault(name, [])
            if (line := self._line()) not in lines:
                lines.append(line)
        elif self._routes[operator] is not None:
            self.comparison.native.add(name)

    def _blames_a_part(self, call: Call, device: torch.device) -> bool:
        """Whether an operator inside a composite one is wrong, or rounds. That is then recorded."""
        # A subclass gets the call before any composite does.
        is_plain = tensor_class(device) is torch.Tensor
        if not (is_plain and is_composite(EXPLICIT, call.operator, device)):
            return False
        inner = ComparingMode(self._tolerance, self._around)
        inner._thread, inner._is_inner = self._thread, True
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
        if is_absence(error):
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
            line=self._line(),
        )
        self._list(mismatch)

    def _line(self) -> str:
        if line := _users_line(inspect.currentframe()):
            return line
        # Autograd's own threads have no frame of the caller's.
        frames = sys._current_frames()  # noqa: SLF001 - documented, despite its name
        return _users_line(frames.get(self._thread))

    def _list(self, mismatch: Mismatch) -> None:
        if (key := attrs.evolve(mismatch, error=0, detail="")) not in self._listed:
            self._listed.add(key)
            self.comparison.mismatches.append(mismatch)


def _users_line(frame: FrameType | None) -> str:
    """The innermost line of the caller's own files, or else of a package that is not torch."""
    in_package = ""
    while frame:
        # The package first: under ``python -m``, a module of ours is named ``__main__``.
        module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARIES:
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if not (line.startswith(_INSTALLED) or _PACKAGE_FOLDERS.search(line)):
                return line
            in_package = in_package or line
        frame = frame.f_back
    return in_package


def _lines_by_operator(mismatches: Sequence[Mismatch]) -> dict[str, list[str]]:
    lines: dict[str, list[str]] = {}
    for operator, line in dict.fromkeys((each.operator, each.line) for each in mismatches):
        lines.setdefault(operator, []).append(line)
    return lines
