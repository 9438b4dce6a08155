"""torch's own samples for its operators, run under the comparison."""

import contextlib
import functools
import importlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchbay.core.messages import describe_error
from torchbay.distributed.trees import leaves, map_leaves
from torchbay.engine.worker import Worker
from torchbay.testing.checks.outcomes import Fault, FaultsError, NotApplicableError
from torchbay.testing.checks.subject import Subject

PREFIX = "opinfo."
_MOST_SAMPLES = 20


# Any, throughout: OpInfos are internal to torch, and have no annotations.
@functools.cache
def _opinfos() -> dict[str, Any]:
    # The import takes seconds and changes torch's settings, so only a child process makes it.
    database = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    return {
        PREFIX + each.full_name: each
        for each in database
        if torch.float32 in each.supported_dtypes("cpu") and not each.has_nondeterministic_output
    }


def names() -> list[str]:
    return list(_opinfos())


def check(name: str, subject: Subject) -> str:
    def job(worker: Worker) -> int:
        if worker.device.type == "cpu":
            raise NotApplicableError("the device is the CPU, so there is nothing to compare")
        count = 0
        for count, sample in enumerate(_samples(name), 1):
            subject.tracker.step(f"sample {count} of {name}", is_unusual=True)
            mode = subject.comparing()
            try:
                _run(name, sample, worker.device, mode)
            except FaultsError as error:
                faults.extend(error.faults)
            except Exception as error:  # noqa: BLE001 - it becomes a fault, and the others go on
                if not mode.comparison.mismatches:
                    said = describe_error(error).splitlines()[0]
                    detail = f"sample {count} ({sample.summary()}) raised {said}"
                    faults.append(Fault.of_error(error, detail))
            faults.extend(subject.faults_in(mode.comparison))
        return count

    faults: list[Fault] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Many samples use what torch has deprecated.
        count = subject.run(job, is_tracked=False)
    if faults:
        raise FaultsError(faults)
    if not count:
        raise NotApplicableError("none of its samples runs on the CPU with dense tensors")
    return f"{count} samples match"


def _samples(name: str) -> Iterator[Any]:
    info = _opinfos()[name]
    has_gradients = info.supports_autograd and torch.float32 in info.supported_backward_dtypes(
        "cpu"
    )
    made = info.sample_inputs("cpu", torch.float32, requires_grad=has_gradients)
    for sample in itertools.islice(made, _MOST_SAMPLES):
        tensors = _tensors((sample.input, sample.args, sample.kwargs))
        if any(each.layout != torch.strided for each in tensors):
            continue
        try:
            _run(name, sample, torch.device("cpu"), contextlib.nullcontext())
        except (RuntimeError, TypeError, ValueError):
            continue  # What the CPU refuses is no measure of a device.
        yield sample


def _run(
    name: str, sample: Any, device: torch.device, mode: contextlib.AbstractContextManager[object]
) -> None:
    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    first, args, kwargs = map_leaves(
        (sample.input, sample.args, sample.kwargs), lambda each, _: move(each), torch.is_tensor
    )
    if "device" in kwargs:
        kwargs["device"] = device
    if name == f"{PREFIX}tensor_split":
        args = sample.args  # torch wants these indices on the host.
    with mode:
        results = _tensors(_opinfos()[name](first, *args, **kwargs))
        if ends := [each for each in results if each.requires_grad]:
            torch.autograd.backward(ends, [torch.ones_like(each) for each in ends])


def _tensors(value: object) -> list[Tensor]:
    return [each for each in leaves(value) if isinstance(each, Tensor)]
