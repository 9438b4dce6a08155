"""Checks on several devices: each claimed strategy."""

import os

import attrs

from torchbay.core.messages import describe_error
from torchbay.engine.engine import Engine
from torchbay.errors import MisconfigurationException, TorchbayError, WorkerError
from torchbay.launch.processes import ProcessInUseError
from torchbay.strategies.choice import choose_strategy
from torchbay.strategies.protocols import SupportsLaunch
from torchbay.testing.checks import behaviour
from torchbay.testing.checks.outcomes import CheckFailedError, NotApplicableError
from torchbay.testing.checks.subject import Subject


@attrs.frozen
class _Job:
    """The smallest run on several devices."""

    devices: int
    strategy: str
    has_own_launcher: bool


def process_per_device(subject: Subject) -> Engine:
    """An engine whose ranks are joined by ``torch.distributed``."""
    job = _smallest_job(subject)
    if job.has_own_launcher:
        raise NotApplicableError(f"{job.strategy} starts and connects its processes itself")
    return Engine(accelerator=subject.backend().accelerator, devices=job.devices)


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
    if os.name != "posix":
        raise NotApplicableError("torchbay cannot start processes on this system")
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
