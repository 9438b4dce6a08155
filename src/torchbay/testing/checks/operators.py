"""The checks of the operator table."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch

from torchbay.core.messages import describe_error
from torchbay.engine.worker import Worker
from torchbay.testing.checks.outcomes import REMEDIES, Fault, FaultsError, NotApplicableError
from torchbay.testing.checks.subject import Subject, is_working, one_thread
from torchbay.testing.comparison import Comparison
from torchbay.testing.comparison.differences import ROUNDED_TOLERANCES, Results, type_name
from torchbay.testing.report import Cell
from torchbay.testing.samples import LAYOUTS, VARIANTS, Sample, operator_table

_PRODUCTS = Sample("c(N, K) @ c(K, N), F.conv2d(c(b, C, H, H), c(C, C, 3, 3))", variant="large")
#: In these, rounding errors grow from kernel to kernel, or equal values may be taken in any order.
_UNSTABLE = ("extreme", "broadcast")
#: What these find does not depend on the type.
_FLOAT32_ONLY = ("mixed", "single", "second_device", "broadcast", "empty")
_EDGE_REMEDIES = {
    **dict.fromkeys(LAYOUTS, "Follow each tensor's strides and offset, or copy it first."),
    "empty": "Give the CPU's result for an input with no elements, without launching a kernel.",
}
_EXTREME_REMEDY = "Guard against overflow, and treat NaN, infinity and zero as the CPU does."
_HOST = torch.device("cpu")


@attrs.frozen
class _Run:
    sample: Sample
    device: torch.device
    comparison: Comparison
    #: Or what stopped it.
    found: Results | Exception


def check(name: str, subject: Subject) -> str:
    if name == "loss_scaling" and (reason := subject.why_not("16-mixed")):
        raise NotApplicableError(reason)
    count = _compare(name, subject)
    if not (subject.is_quick or subject.device_type() == "cpu"):
        _time(Sample(operator_table()[name][0], variant="timed"), subject)
    return f"{count} samples match"


@one_thread()
def _compare(name: str, subject: Subject) -> int:
    """How many samples there were."""
    # First, because autograd learns of no device after a process's first backward pass.
    second = None if subject.is_quick else subject.run(subject.second_device, is_tracked=False)
    # The CPU's results are made and read outside the run, beyond the reach of the backend's hooks.
    runs = _run_all(_samples(name, subject, has_second=second is not None), subject, second)
    subject.tracker.step("")
    faults, verdicts = list[Fault](), dict[tuple[str, str], bool]()
    for run in runs:
        found = [_classified(each, run.sample) for each in _faults(run, subject)]
        cell = type_name(run.sample.dtype), run.sample.variant
        verdicts[cell] = verdicts.get(cell, True) and not found
        faults += found
    subject.seen.cells = [Cell(*cell, passed) for cell, passed in verdicts.items()]
    subject.seen.dtypes.update(dtype for dtype, _ in verdicts)
    if faults:
        raise FaultsError(faults)
    return len(runs)


def rounded_tolerance(subject: Subject) -> float:
    """The tolerance for a whole computation, given how the device multiplies float32."""
    (run,) = _run_all([_PRODUCTS], subject)
    rounded = [ROUNDED_TOLERANCES[each] for each in run.comparison.rounded.values()]
    return max([subject.tolerance, *rounded])


def _samples(name: str, subject: Subject, *, has_second: bool) -> list[Sample]:
    # On the host only whole calls can differ, and those are judged in float32.
    dtypes = [torch.float32] if subject.device_type() == "cpu" else subject.dtypes()
    if name == "loss_scaling":  # It is for float16, and CUDA has no kernel for bfloat16.
        dtypes = [each for each in dtypes if each != torch.bfloat16]
    variants = [each for each in VARIANTS if has_second or each != "second_device"]
    every = itertools.product(
        dtypes, ["plain"] if subject.is_quick else variants, operator_table()[name]
    )
    samples = (
        Sample(call, dtype, variant)
        for dtype, variant, call in every
        if dtype == torch.float32 or variant not in _FLOAT32_ONLY
    )
    return [each for each in samples if each.is_valid]


def _run_all(
    samples: Sequence[Sample], subject: Subject, second: torch.device | None = None
) -> list[_Run]:
    backend, runs = subject.backend(), list[_Run]()

    def job(worker: Worker) -> None:
        wait = subject.waiter(backend)
        for sample in samples:
            device = second if second and sample.variant == "second_device" else worker.device
            runs.append(run := _run(sample, subject, device, wait))
            if isinstance(run.found, Exception) and not is_working(device, wait):
                raise run.found  # Each later call would fail too, through no fault of its own.

    try:
        subject.run(job, is_tracked=False, backend=backend)
    except Exception:
        if not (runs and isinstance(runs[-1].found, Exception)):
            raise
    return runs


def _run(
    sample: Sample, subject: Subject, device: torch.device, wait: Callable[[torch.device], None]
) -> _Run:
    cell = type_name(sample.dtype), sample.variant
    reproduction = _reproduction(sample, device, subject)
    is_first = any(sample.call == calls[0] for calls in operator_table().values())
    is_unusual = cell != ("float32", "plain") or not is_first
    subject.tracker.step(_describe(sample), reproduction, is_unusual=is_unusual, cell=cell)
    mode = subject.comparing()
    try:
        found = sample.run(device, None if device.type == "cpu" else mode)
        wait(device)  # Reading an empty result waits for nothing.
    except Exception as error:  # noqa: BLE001 - it becomes a fault, and the other samples go on
        return _Run(sample, device, mode.comparison, error)
    return _Run(sample, device, mode.comparison, found)


def _faults(run: _Run, subject: Subject) -> Iterator[Fault]:
    sample, reproduction = run.sample, _reproduction(run.sample, run.device, subject)
    yield from subject.faults_in(run.comparison, reproduction)
    if isinstance(run.found, FaultsError):
        yield from run.found.faults
        return
    if run.comparison.mismatches:
        return
    # What lies between the kernels, such as views and autograd, shows only in the whole call.
    suspects = tuple(sorted(run.comparison.unchecked))
    ran = f"; it ran {', '.join(suspects)}" if suspects else ""
    if isinstance(run.found, Exception):
        detail = f"{_describe(sample)}: it raised {describe_error(run.found).splitlines()[0]}{ran}"
        yield Fault.of_error(run.found, detail, reproduction)
    elif problem := _whole_difference(sample, run.comparison, run.found, subject):
        detail = f"{_describe(sample)}: {problem}{ran}"
        yield Fault(None, detail, reproduction, causes=suspects)


def _whole_difference(
    sample: Sample, comparison: Comparison, found: Results, subject: Subject
) -> str | None:
    is_stable = sample.dtype == torch.float32 and sample.variant not in _UNSTABLE
    if not (is_stable or comparison.unchecked):
        return None  # Each kernel was right, and the whole may differ all the same.
    problem = sample.difference(found, subject.tolerance)
    if problem and (comparison.rounded or comparison.unchecked):
        # Rounded products of huge values can change a softmax beyond any tolerance.
        tolerance = rounded_tolerance(subject)
        is_lost = sample.variant == "extreme" and tolerance > subject.tolerance
        return sample.difference(found, math.inf if is_lost else tolerance)
    return problem


def _classified(fault: Fault, sample: Sample) -> Fault:
    if sample.is_edge and not fault.is_fatal:
        remedy = _EDGE_REMEDIES.get(sample.variant, _EXTREME_REMEDY)
        return attrs.evolve(fault, kind="edge", remedy=remedy)
    return attrs.evolve(fault, remedy=fault.remedy or REMEDIES[fault.kind])


def _time(sample: Sample, subject: Subject) -> None:
    backend = subject.backend()
    subject.tracker.step(_describe(sample), is_unusual=True)
    on_host = sample.seconds(_HOST, lambda device: None)
    try:
        subject.seen.device_seconds = subject.run(
            lambda worker: sample.seconds(worker.device, subject.waiter(backend)),
            is_tracked=False,
            backend=backend,
        )
    except torch.OutOfMemoryError:
        return  # A small device is not wrong.
    except RuntimeError as error:
        detail = f"{_describe(sample)}: it raised {describe_error(error).splitlines()[0]}"
        reproduction = _reproduction(sample, _HOST, subject)
        raise FaultsError([Fault.of_error(error, detail, reproduction)]) from error
    subject.seen.cpu_seconds = on_host


def _describe(sample: Sample) -> str:
    return f"{sample.call} with {sample.variant} {type_name(sample.dtype)} inputs"


def _reproduction(sample: Sample, device: torch.device, subject: Subject) -> str:
    made = f"Sample({sample.call!r}, {sample.dtype}, {sample.variant!r})"
    place = repr(str(device)) if sample.variant == "second_device" else "worker.device"
    return f"{made}.explain({place}, {subject.tolerance:g})"
