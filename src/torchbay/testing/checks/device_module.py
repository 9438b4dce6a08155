"""The check of torch's module for the device, such as ``torch.npu``."""

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType

import torch

from torchbay.accelerators.device_modules import device_module, function
from torchbay.core.messages import describe_error
from torchbay.engine.worker import Worker
from torchbay.testing.checks.abilities import ABILITIES, ABSENCES
from torchbay.testing.checks.outcomes import (
    CheckFailedError,
    Fault,
    FaultsError,
    NotApplicableError,
    expect,
)
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison.dispatch import dispatch_key

#: torch calls these without looking whether they exist, as in each step of Adam.
_NEEDED = ("is_available", "device_count", "current_device")
_FSDP = (
    *("Stream", "Event", "stream", "current_stream"),
    *("is_initialized", "device_count", "current_device", "set_device"),
)
_TORCHTITAN = (
    *("get_device_name", "get_device_properties", "memory_stats", "reset_peak_memory_stats"),
    *("empty_cache", *_FSDP),
)


def check(subject: Subject) -> str:
    kind = subject.device_type()
    if kind == "cpu":
        raise NotApplicableError("its devices are the CPU")
    module = device_module(kind)
    is_added = dispatch_key(kind) == torch.DispatchKey.PrivateUse1

    def job(worker: Worker) -> None:
        subject.seen.readiness = _readiness(module, worker)
        if is_added:
            _expect_right_answers(torch.get_device_module(kind), worker.device)

    subject.run(job, is_tracked=False)
    if not is_added:
        return f"torch asks nothing of a module for {kind} devices that it does not bring itself"
    _expect_needed(device_module(kind), kind)  # Only now, because a run lends what is missing.
    return "; ".join([f"torch.{kind} has what training needs", *_gaps(module, kind)])


def _expect_needed(module: ModuleType | None, kind: str) -> None:
    errors = {}
    for name in _NEEDED:
        try:
            getattr(module, name)
        except AttributeError as error:
            errors[name] = describe_error(error)
    if errors:
        detail = f"torch.{kind} lacks {', '.join(errors)}, which torch calls, as in Adam's step"
        raise FaultsError([Fault(None, detail, kind="missing", causes=tuple(errors.values()))])


def _expect_right_answers(module: ModuleType, device: torch.device) -> None:
    def ask(name: str) -> object:
        try:
            return getattr(module, name, lambda: None)()
        except ABSENCES as error:
            said = f"torch.{device.type}.{name}() raised {describe_error(error)}"
            raise CheckFailedError(said) from error

    available, count, current = map(ask, _NEEDED)
    prefix = f"with {device} in use, torch.{device.type}"
    expect(available, f"{prefix}.is_available() gives {available!r}")
    is_counted = isinstance(count, int) and count > (device.index or 0)
    expect(is_counted, f"{prefix}.device_count() gives {count!r}")
    is_index = isinstance(count, int) and current in range(count)
    expect(is_index, f"{prefix}.current_device() gives {current!r}")
    ask("empty_cache")


def _gaps(module: ModuleType | None, kind: str) -> Iterator[str]:
    """What plain torch misses, although a model trains."""
    if lacks := _lacking(kind, ("manual_seed_all", "_is_in_bad_fork")):
        yield f"without {' and '.join(lacks)}, torch.manual_seed does not seed the device"
    cost = "torch.random.fork_rng fails, and torch.utils.checkpoint cannot replay dropout"
    if lacks := _lacking(kind, ("get_rng_state", "set_rng_state")):
        yield f"without {' and '.join(lacks)}, {cost}"
    elif module and not (_takes(module.get_rng_state, 1) and _takes(module.set_rng_state, 2)):
        yield "get_rng_state and set_rng_state take no device, so torch.random.fork_rng fails"


def _readiness(module: ModuleType | None, worker: Worker) -> dict[str, tuple[str, ...]]:
    kind = worker.device.type
    torchtitan = _lacking(kind, _TORCHTITAN)
    if module and "get_device_properties" not in torchtitan:
        properties = module.get_device_properties
        if not _works(lambda: properties(worker.device).total_memory):
            torchtitan += ("get_device_properties().total_memory",)
    can_empty = _works(lambda: ABILITIES["accelerator.empty_cache"].use(worker))
    return {
        "Transformers": () if can_empty else ("torch.accelerator.empty_cache",),
        "torchtitan": torchtitan,
        "fsdp": _lacking(kind, _FSDP),
    }


def _lacking(kind: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if function(kind, name) is None)


def _works(call: Callable[[], object]) -> bool:
    try:
        call()
    except ABSENCES:
        return False
    return True


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A function in C shows no signature.
        pass
    return True
