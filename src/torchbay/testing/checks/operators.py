"""The checks of the operator table."""

import itertools
import math
from collections.abc import Iterator

import attrs
import torch

from torchbay.core.messages import describe_error
from torchbay.engine.worker import Worker
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison import Comparison
from torchbay.testing.comparison.differences import ROUNDED_TOLERANCES, Results, type_name
from torchbay.testing.report import Fault, NotApplicableError, OperatorError
from torchbay.testing.samples import VARIANTS, Sample, operator_table

_PRODUCTS = Sample("c(N, K) @ c(K, N), F.conv2d(c(b, C, H, H), c(C, C, 3, 3))", variant="large")
#: In these, rounding errors grow from kernel to kernel, or equal values may be taken in any order.
_UNSTABLE = ("extreme", "broadcast")


@attrs.frozen
class _Run:
    sample: Sample
    comparison: Comparison
    #: Or what stopped it.
    found: Results | Exception


def check(name: str, subject: Subject) -> str:
    if name == "loss_scaling" and (reason := subject.why_not("16-mixed")):
        raise NotApplicableError(reason)
    # On the host only whole calls can differ, and those are judged in float32.
    dtypes = [torch.float32] if subject.device_type() == "cpu" else subject.dtypes()
    # First, because autograd learns of no device after a process's first backward pass.
    subject.run(lambda worker: None)
    # The CPU's results are made and read outside the run, beyond the reach of the backend's hooks.
    every = itertools.product(dtypes, VARIANTS, operator_table()[name])
    samples = [Sample(call, dtype, variant) for dtype, variant, call in every]
    samples = [each for each in samples if each.is_valid]
    runs = subject.run(
        lambda worker: [_run(each, subject, worker) for each in samples], is_tracked=False
    )
    subject.tracker.step("")
    faults = [fault for run in runs for fault in _kernel_faults(run, subject)]
    # What lies between the kernels, such as views and autograd, shows only in the whole call.
    whole = (fault for run in runs if (fault := _whole_fault(run, subject)))
    if faults := faults + list(itertools.islice(whole, 1)):
        raise OperatorError(faults)
    subject.coverage.dtypes.update(map(type_name, dtypes))
    return f"{len(samples)} samples match"


def rounded_tolerance(subject: Subject) -> float:
    """The tolerance for a whole computation, given how the device multiplies float32."""
    run = subject.run(lambda worker: _run(_PRODUCTS, subject, worker), is_tracked=False)
    rounded = [ROUNDED_TOLERANCES[each] for each in run.comparison.rounded.values()]
    return max([subject.tolerance, *rounded])


def _run(sample: Sample, subject: Subject, worker: Worker) -> _Run:
    is_unusual = (sample.variant, sample.dtype) != ("plain", torch.float32)
    subject.tracker.step(_describe(sample), _reproduction(sample, subject), is_unusual=is_unusual)
    mode = subject.comparing()
    try:
        found = sample.run(worker.device, None if worker.device.type == "cpu" else mode)
    except Exception as error:  # noqa: BLE001 - it becomes a fault, and the other samples go on
        return _Run(sample, mode.comparison, error)
    return _Run(sample, mode.comparison, found)


def _kernel_faults(run: _Run, subject: Subject) -> Iterator[Fault]:
    yield from subject.faults_in(run.comparison, _reproduction(run.sample, subject))
    if isinstance(run.found, OperatorError):
        yield from run.found.faults


def _whole_fault(run: _Run, subject: Subject) -> Fault | None:
    sample, comparison, found = run.sample, run.comparison, run.found
    if comparison.mismatches or isinstance(found, OperatorError):
        return None
    if isinstance(found, Exception):
        problem: str | None = f"it raised {describe_error(found).splitlines()[0]}"
    elif comparison.unchecked or (
        sample.dtype == torch.float32 and sample.variant not in _UNSTABLE
    ):
        problem = sample.difference(found, subject.tolerance)
        if problem and (comparison.rounded or comparison.unchecked):
            # Rounded products of huge values can change a softmax beyond any tolerance.
            tolerance = rounded_tolerance(subject)
            is_lost = sample.variant == "extreme" and tolerance > subject.tolerance
            problem = sample.difference(found, math.inf if is_lost else tolerance)
    else:
        return None  # Each kernel was right, and the whole may differ all the same.
    if problem is None:
        return None
    suspects = ", ".join(sorted(comparison.unchecked))
    detail = f"{_describe(sample)}: {problem}" + (f"; it ran {suspects}" if suspects else "")
    return Fault(None, detail, _reproduction(sample, subject))


def _describe(sample: Sample) -> str:
    return f"{sample.call} with {sample.variant} {type_name(sample.dtype)} inputs"


def _reproduction(sample: Sample, subject: Subject) -> str:
    made = f"Sample({sample.call!r}, {sample.dtype}, {sample.variant!r})"
    return f"{made}.explain(worker.device, {subject.tolerance:g})"
