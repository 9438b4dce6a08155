"""Checks of what a backend says, and of its hooks."""

import contextlib
import math
import numbers
from collections.abc import Callable, Mapping

import attrs
import torch

from torchbay import strategies
from torchbay.core.contract import Contract
from torchbay.core.messages import describe_error
from torchbay.distributed.serialization import pack, unpack
from torchbay.engine.engine import Engine
from torchbay.engine.precision import DTYPES
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator, Devices
from torchbay.selection.backend import Backend, Hooks
from torchbay.selection.choice import best_backend
from torchbay.testing.checks.outcomes import CheckFailedError, NotApplicableError, expect
from torchbay.testing.checks.subject import Subject, devices_of
from torchbay.trainer.trainer import Trainer

_ORDER = ["setup_environment", "setup", "mark_step", "synchronize", "teardown"]


def protocol(subject: Subject) -> str:
    accelerator, contract = subject.backend().accelerator, Contract(Accelerator)
    problems = contract.problems(accelerator, is_class=False)
    problems += contract.misspelt_hooks(type(accelerator))
    expect(not problems, "; ".join(problems))
    hooks = attrs.asdict(Hooks.of(accelerator), recurse=False)
    return f"hooks: {', '.join(name for name, hook in hooks.items() if hook) or 'none'}"


def availability(subject: Subject) -> str:
    if reason := subject.backend().why_unavailable():
        raise NotApplicableError(f"the hardware is not available: {reason}")
    return "the hardware is available"


def claims(subject: Subject) -> str:
    backend = subject.backend()
    backend.priority()
    hook = backend.hooks.supported_precisions
    precisions = list(backend.ask("supported_precisions", hook)) if hook else []
    claimed = subject.strategies()
    unknown = [each for each in precisions if each not in DTYPES]
    unknown += [each for each in claimed if each not in strategies.registry]
    expect(not unknown, f"it claims {unknown}, which torchbay does not have")
    return f"strategies: {', '.join(claimed)}"


def device_count(subject: Subject) -> str:
    backend = subject.backend()
    count = backend.auto_count()
    _devices(backend, 1)
    devices = _devices(backend, count)
    # A hook can give each process a card of its own under one name.
    may_repeat = devices[0].type == "cpu" or backend.hooks.setup_environment
    expect(may_repeat or len(set(devices)) == count, f"{devices} names a device twice")
    return ", ".join(map(str, devices))


def parsing(subject: Subject) -> str:
    backend = subject.backend()
    count = backend.auto_count()
    every = _devices(backend, count)
    for request, wanted in ((1, every[:1]), ([0], every[:1]), ([count - 1], every[-1:])):
        found = _devices(backend, request)
        expect(found == wanted, f"devices={request} gave {found}, but {wanted} was expected")
    if every[0].type != "cpu":  # On the host, a "device" is only a process.
        too_many: tuple[Devices, ...] = (count + 1, [count])
        for excess in too_many:
            with contextlib.suppress(MisconfigurationException):
                found = _devices(backend, excess)
                raise CheckFailedError(
                    f"there are {count} devices, but devices={excess} gave {found}"
                )
    return "a count and a list of indices give the same devices"


def stats(subject: Subject) -> str:
    backend = subject.backend()
    if (hook := backend.hooks.get_device_stats) is None:
        raise NotApplicableError("it has no get_device_stats")
    engine = Engine(accelerator=backend.accelerator, devices=1)
    try:
        found: object = engine.spawn(lambda worker: hook(worker.device))[0]
    except NotImplementedError as error:
        raise NotApplicableError(f"it has no stats ({describe_error(error)})") from error
    if not isinstance(found, Mapping):
        raise CheckFailedError(f"get_device_stats gave {found!r}")
    for name, value in found.items():
        is_number = isinstance(value, numbers.Real) and math.isfinite(value)
        expect(isinstance(name, str) and is_number, f"get_device_stats gave {name!r}: {value!r}")
    return ", ".join(found) or "none"


def hook_order(subject: Subject) -> str:
    calls: list[str] = []
    recorded = _Recorded(subject.backend(), calls)
    with subject.tracking():
        Trainer(accelerator=recorded.as_backend(), devices=1, shard=False, progress=False).fit(
            torch.nn.Linear(2, 1),
            [torch.ones(2, 2)],
            step=lambda model, batch: model(batch).sum(),
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        )
    order = list(dict.fromkeys(calls))
    expect(
        order == [each for each in _ORDER if each in order], f"the hooks ran in the order {order}"
    )
    return ", ".join(order) or "it has no hooks for a run"


def pickling(subject: Subject) -> str:
    backend = subject.backend()
    before = _devices(backend, 1)
    for moment in ("before", "after"):
        twin: Backend = unpack(pack(f"The backend, {moment} a run,", backend))
        expect(_devices(twin, 1) == before, f"a copy made {moment} a run gives other devices")
        Engine(accelerator=twin.accelerator, devices=1).spawn(_touch)
        Engine(accelerator=backend.accelerator, devices=1).spawn(_touch)
    return "a pickled copy runs"


def teardown(subject: Subject) -> str:
    class PlannedError(Exception):
        pass

    def fail(worker: Worker) -> None:
        raise PlannedError

    engine = Engine(accelerator=subject.backend().accelerator, devices=1)
    with contextlib.suppress(PlannedError):
        engine.spawn(fail)
    engine.spawn(_touch)
    engine.spawn(_touch)
    return "it runs again after a failed run and after a successful one"


def auto(subject: Subject) -> str:
    """A backend with a priority must not be outranked by the CPU."""
    assert subject.registry is not None
    backend = subject.backend()
    try:
        winner = best_backend(subject.registry)
    except MisconfigurationException:
        winner = None
    if winner and (winner.name, type(winner.accelerator)) == (
        backend.name,
        type(backend.accelerator),
    ):
        return 'accelerator="auto" picks it'
    if (priority := backend.priority()) is None:
        raise NotApplicableError('accelerator="auto" never picks it: it has no auto_priority()')
    if (
        winner is None
        or priority > (winner.priority() or 0)
        or type(winner.accelerator) is type(backend.accelerator)
    ):
        return 'accelerator="auto" picks it once it is registered'
    said = f'accelerator="auto" picks {winner.name!r}, which outranks the priority {priority}'
    expect(subject.device_type() == "cpu" or _devices(winner, 1)[0].type != "cpu", said)
    raise NotApplicableError(said)


def _devices(backend: Backend, request: Devices) -> list[torch.device]:
    count = request if isinstance(request, int) else len(request)
    found = devices_of(backend, request)
    expect(len(found) == count, f"devices={request} gave {len(found)} devices: {found}")
    return found


def _touch(worker: Worker) -> None:
    worker.to_device(torch.ones(1))


class _Recorded:
    """A backend that notes each call of a hook, and names the hook that raises."""

    def __init__(self, backend: Backend, calls: list[str]) -> None:
        for name in Accelerator.__abstractmethods__:
            setattr(self, name, getattr(backend.accelerator, name))
        for name, hook in attrs.asdict(backend.hooks, recurse=False).items():
            if hook is not None:
                setattr(self, name, self._recording(name, hook, calls) if name in _ORDER else hook)

    def as_backend(self) -> Accelerator:
        assert isinstance(self, Accelerator)
        return self

    @staticmethod
    def _recording(
        name: str, hook: Callable[..., object], calls: list[str]
    ) -> Callable[..., object]:
        def recorded(*args: object) -> object:
            earlier = list(dict.fromkeys(calls))
            calls.append(name)
            try:
                return hook(*args)
            except Exception as error:
                raise CheckFailedError(
                    f"{name} raised {describe_error(error)}, when called after {earlier}"
                ) from error

        return recorded
