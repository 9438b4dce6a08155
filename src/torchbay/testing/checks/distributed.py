"""Checks on several devices: a card for each rank, and each claimed strategy."""

import os

import attrs
import torch

from torchbay.accelerators.device_modules import device_module
from torchbay.core.messages import describe_error
from torchbay.engine.engine import Engine
from torchbay.engine.worker import Worker
from torchbay.errors import MisconfigurationException, TorchbayError, WorkerError
from torchbay.launch.processes import ProcessInUseError
from torchbay.strategies.choice import choose_strategy
from torchbay.strategies.protocols import SupportsLaunch
from torchbay.testing.checks import behaviour
from torchbay.testing.checks.subject import Subject
from torchbay.testing.report import CheckFailedError, NotApplicableError, expect


@attrs.frozen
class _Job:
    """The smallest run on several devices."""

    devices: int
    strategy: str
    has_own_launcher: bool


@attrs.frozen
class _Card:
    """All that can tell a rank's card from another's."""

    device: torch.device
    current: object
    #: Some backends show each process one card, under one name.
    environment: frozenset[tuple[str, str]]


def process_per_device(subject: Subject) -> Engine:
    """An engine whose ranks are joined by ``torch.distributed``."""
    job = _smallest_job(subject)
    if job.has_own_launcher:
        raise NotApplicableError(f"{job.strategy} starts and connects its processes itself")
    return Engine(accelerator=subject.backend().accelerator, devices=job.devices)


def distinct_cards(subject: Subject) -> str:
    if subject.device_type() == "cpu":
        raise NotApplicableError("its devices are the CPU")
    cards = process_per_device(subject).spawn(_card)
    for rank, card in enumerate(cards):
        expect(
            card.current is None or card.device.index in (None, card.current),
            f"rank {rank} is on {card.device}, but its current device is {card.current}",
        )
    shown = ", ".join(str(each.device) for each in cards)
    expect(len(set(cards)) == len(cards), f"the ranks share a device: their tensors are on {shown}")
    return f"the ranks are on {shown}"


def gradient_sync(subject: Subject) -> str:
    job = _smallest_job(subject)
    return f"{job.strategy} on {job.devices} devices: {_fit(subject, job.strategy, job.devices)}"


def strategies(subject: Subject) -> str:
    """Those that `gradient_sync` and the one-device checks leave out."""
    try:
        job = _smallest_job(subject)
    except NotApplicableError:
        job = _Job(1, "", has_own_launcher=False)
    covered = (job.strategy, choose_strategy("auto", subject.backend(), 1).name)
    if not (names := [each for each in subject.strategies() if each not in covered]):
        raise NotApplicableError("it claims no other strategy")
    details, problems, has_died = [], [], False
    for name in names:
        subject.tracker.step(f"a run with {name}")
        try:
            details.append(_fit_where_it_runs(subject, name, job.devices))
        except ProcessInUseError:
            raise
        except (CheckFailedError, TorchbayError, RuntimeError, AttributeError) as error:
            problems.append(f"it claims {name}, but that gave {describe_error(error)}")
            has_died |= isinstance(error, WorkerError)
    if problems:
        raise (WorkerError if has_died else CheckFailedError)("; ".join(problems))
    return "; ".join(details)


def _fit_where_it_runs(subject: Subject, strategy: str, devices: int) -> str:
    try:
        return f"{strategy} on {devices} device(s): {_fit(subject, strategy, devices)}"
    except MisconfigurationException as refusal:
        # A launcher of its own may depend on the runtime. Any other refusal breaks the claim.
        chosen: object = choose_strategy(strategy, subject.backend(), devices).strategy
        can_run_alone = devices > 1 and isinstance(chosen, SupportsLaunch)
        if not can_run_alone or isinstance(refusal, ProcessInUseError):
            raise
        return f"{strategy} on 1 device only: {_fit(subject, strategy, 1)} ({refusal})"


def _fit(subject: Subject, strategy: str, devices: int) -> str:
    if subject.tracker.fatal:
        behaviour.compare_kernels(subject)  # Other processes would run into those again.
    return behaviour.fit(subject, strategy, devices)


def _smallest_job(subject: Subject) -> _Job:
    backend = subject.backend()
    # Some hardware runs on one device or on all, and the host makes as many as it is asked for.
    for count in dict.fromkeys([2, max(2, backend.auto_count())]):
        try:
            backend.devices(count)
            choice = choose_strategy("auto", backend, count)
        except MisconfigurationException as error:
            refusal = error
        else:
            strategy: object = choice.strategy
            return _Job(count, choice.name, isinstance(strategy, SupportsLaunch))
    raise NotApplicableError(f"it needs two devices. {refusal}")


def _card(worker: Worker) -> _Card:
    device = torch.ones(1).to(worker.device).device
    current = getattr(device_module(device.type), "current_device", lambda: None)()
    environment = frozenset(each for each in os.environ.items() if not each[0].endswith("RANK"))
    return _Card(device, current, environment)
