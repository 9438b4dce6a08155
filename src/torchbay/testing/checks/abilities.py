"""Abilities that other frameworks want. A device may lack them, but may not get them wrong."""

from collections.abc import Callable

import attrs
import torch

from torchbay.core.messages import describe_error
from torchbay.engine.worker import Worker
from torchbay.testing.checks.outcomes import CheckFailedError, NotApplicableError, expect
from torchbay.testing.checks.subject import Subject

ABSENCES = (RuntimeError, AttributeError, AssertionError, TypeError, ValueError)


@attrs.frozen
class _Ability:
    use: Callable[[Worker], object]
    #: To follow "so".
    cost: str


def _pinned_memory(worker: Worker) -> None:
    host = torch.arange(1000.0).pin_memory()
    expect(host.is_pinned(), "pin_memory() gave a tensor that is not pinned")
    back = host.to(worker.device, non_blocking=True).cpu()
    expect(torch.equal(back, host), "a non-blocking copy from pinned memory changed the values")


def _streams(worker: Worker) -> None:
    module = torch.get_device_module(worker.device)
    stream, event = module.Stream(), module.Event()
    with module.stream(stream):
        ones = torch.ones(1000).to(worker.device)
        event.record(stream)
    module.current_stream().wait_event(event)
    expect(ones.cpu().sum() == 1000, "work on another stream was not done after its event")


def _generator(worker: Worker) -> None:
    generator = torch.Generator(worker.device)
    first, again = (
        torch.rand(9, generator=generator.manual_seed(1), device=worker.device).cpu()
        for _ in range(2)
    )
    expect(torch.equal(first, again), "a torch.Generator drew different numbers from one seed")


def _accelerator_call(name: str) -> Callable[[Worker], object]:
    def use(worker: Worker) -> object:
        current = torch.accelerator.current_accelerator()
        if current is None or current.type != worker.device.type:
            raise NotImplementedError(f"torch.accelerator stands for {current}")
        return getattr(torch.accelerator, name)()

    return use


ABILITIES = {
    "pinned_memory": _Ability(
        _pinned_memory,
        "copies to the device block, and Transformers needs dataloader_pin_memory=False",
    ),
    "streams": _Ability(_streams, "FSDP cannot run, and communication never overlaps with compute"),
    "generator": _Ability(_generator, "code that passes generator= to a random operator fails"),
    "accelerator.synchronize": _Ability(
        _accelerator_call("synchronize"),
        "device-neutral code cannot wait for the device or time it",
    ),
    "accelerator.empty_cache": _Ability(
        _accelerator_call("empty_cache"), "code that calls it fails, as Transformers' Trainer does"
    ),
    "accelerator.memory_allocated": _Ability(
        _accelerator_call("memory_allocated"), "device-neutral code cannot report memory use"
    ),
}


def check(name: str, subject: Subject) -> str:
    if subject.device_type() == "cpu":
        raise NotApplicableError("the CPU does not need it")
    pins = subject.backend().hooks.pinned_transfers

    def job(worker: Worker) -> str:
        try:
            ABILITIES[name].use(worker)
        except ABSENCES as error:
            said = describe_error(error).splitlines()[0][:80]
            if name == "pinned_memory" and pins and pins():
                raise CheckFailedError(f"it claims pinned_transfers(), but got {said}") from error
            raise NotApplicableError(f"not supported, so {ABILITIES[name].cost}") from error
        return "present"

    return subject.run(job, is_tracked=False)
