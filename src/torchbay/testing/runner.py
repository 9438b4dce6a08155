"""The list of checks, and the two ways to run it."""

import functools
from collections.abc import Callable

from torchbay import accelerators
from torchbay.core.messages import describe_error
from torchbay.core.options import positive_number
from torchbay.core.registry import Registry
from torchbay.errors import TorchbayError, UnknownNameError
from torchbay.protocols import Accelerator
from torchbay.testing import behaviour, contract
from torchbay.testing.report import CheckResult, Report
from torchbay.testing.subject import CheckFailedError, NotApplicableError, Subject

_KERNELS = "If the chip rounds more coarsely by design, raise the tolerance."
_CLAIM = "Fix autocast for this type, or leave it out of supported_precisions()."

#: Each check, and the remedy for its failure.
CHECKS: dict[str, tuple[Callable[[Subject], str], str]] = {
    "protocol": (contract.protocol, "Match the names and signatures in torchbay.protocols."),
    "availability": (contract.availability, "Make is_available() return a bool, and never raise."),
    "claims": (contract.claims, "Claim only the precisions and strategies that Engine takes."),
    "device_count": (
        contract.device_count,
        "Give as many distinct torch devices as auto_device_count() says.",
    ),
    "parsing": (
        contract.parsing,
        "Take both a count and a list of indices, and raise for devices that do not exist.",
    ),
    "stats": (contract.stats, "Return a mapping from names to finite numbers."),
    "hook_order": (
        contract.hook_order,
        "Expect setup_environment, setup, mark_step, synchronize and teardown in that order.",
    ),
    "pickling": (
        contract.pickling,
        "Open handles in setup_environment and drop them in teardown: workers get a pickled copy.",
    ),
    "teardown": (
        contract.teardown,
        "Make teardown work after a failure too, and leave the backend ready for another run.",
    ),
    "placement": (behaviour.placement, "Give a device that can hold tensors and copy them back."),
    "forward": (behaviour.forward, f"Fix embedding, linear, layer_norm or tanh. {_KERNELS}"),
    "backward": (behaviour.backward, f"Fix the backward kernels. {_KERNELS}"),
    "optimizer": (
        behaviour.optimizer,
        "Make in-place updates reach the parameters. A lazy device needs mark_step().",
    ),
    "tied_weights": (
        behaviour.tied_weights,
        "Keep a shared parameter one tensor, and add up the gradients of its uses.",
    ),
    "bf16-mixed": (functools.partial(behaviour.precision, "bf16-mixed"), _CLAIM),
    "16-mixed": (functools.partial(behaviour.precision, "16-mixed"), _CLAIM),
    "checkpoint": (
        behaviour.checkpoint,
        "Make copies to and from the host exact, and define get_rng_state and set_rng_state.",
    ),
    "gradient_sync": (
        behaviour.gradient_sync,
        "Name in distributed_backend() a backend whose all_reduce works on this device's tensors.",
    ),
}
#: Nothing after one of these can be judged unless it passes.
_GATES = ("protocol", "availability")


def check_accelerator(
    accelerator: str | Accelerator,
    /,
    *,
    registry: Registry[Accelerator] | None = None,
    tolerance: float = 1e-4,
) -> Report:
    """Run every check on a backend, given by name or as an instance.

    `tolerance` is how far a float32 tensor may be from the CPU's, as a share of its largest value.
    """
    subject = _subject(accelerator, registry, tolerance)
    results: list[CheckResult] = []
    for name in CHECKS:
        results.append(_blocked(name, results) or _run(name, subject))
    return Report(subject.name, tuple(results))


def conformance_tests(
    accelerator: str | Accelerator,
    /,
    *,
    registry: Registry[Accelerator] | None = None,
    tolerance: float = 1e-4,
) -> Callable[[str], None]:
    """One pytest test for each check: write ``test_acme = conformance_tests("acme")``."""
    import pytest

    @pytest.mark.parametrize("check", CHECKS)
    def test(check: str) -> None:
        subject = _subject(accelerator, registry, tolerance)
        gates = _GATES[: _GATES.index(check)] if check in _GATES else _GATES
        result = _blocked(check, [_run(gate, subject) for gate in gates]) or _run(check, subject)
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test


def _subject(
    accelerator: str | Accelerator, registry: Registry[Accelerator] | None, tolerance: float
) -> Subject:
    names = accelerators.registry if registry is None else registry
    return Subject(accelerator, names, positive_number("tolerance", tolerance))


def _blocked(name: str, earlier: list[CheckResult]) -> CheckResult | None:
    for gate in earlier:
        if gate.name in _GATES and gate.status != "passed":
            why = gate.detail if gate.status == "skipped" else f"the {gate.name} check failed"
            return CheckResult(name, "skipped", why)
    return None


def _run(name: str, subject: Subject) -> CheckResult:
    check, remedy = CHECKS[name]
    try:
        return CheckResult(name, "passed", check(subject))
    except NotApplicableError as reason:
        return CheckResult(name, "skipped", str(reason))
    except UnknownNameError:
        raise  # The caller's mistake, not the backend's.
    except (CheckFailedError, TorchbayError) as error:
        detail = str(error)
    except Exception as error:  # noqa: BLE001 - reporting a backend's errors is the kit's job
        detail = describe_error(error)
    return CheckResult(name, "failed", f"{detail.rstrip('.')}.", remedy)
