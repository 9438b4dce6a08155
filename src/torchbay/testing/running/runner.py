"""The two ways to run the kit from Python."""

import functools
from collections.abc import Callable

from torchbay import accelerators
from torchbay.core.registry import Registry
from torchbay.protocols import Accelerator
from torchbay.testing.report import Report
from torchbay.testing.running.options import File, Only, Options
from torchbay.testing.running.session import Session
from torchbay.testing.running.target import Given, Target


def check_accelerator(
    accelerator: Given,
    /,
    *,
    registry: Registry[Accelerator] | None = None,
    tolerance: float = 1e-4,
    only: Only = None,
    timeout: float = 180,
    expected_failures: File = None,
    full: bool = False,
    quick: bool = False,
) -> Report:
    """Run the checks on a backend, given by name, as a `Spec` or as an instance.

    They run in a child process, which imports the backend's module and that of its device.

    :param tolerance: The relative error allowed in a float32 result.
    :param only: Names of checks or of groups. The checks that those depend on run too.
    :param timeout: The time limit of each check, in seconds.
    :param expected_failures: A file of checks that may fail, one on each line, with ``#`` comments.
    :param full: Whether to also run torch's OpInfo samples, which needs the ``opinfo`` extra.
    :param quick: Whether to run only plain float32 samples and one model, on one device. It
        leaves out ``memory`` and the times. A check that `only` names still runs.
    """
    options = Options.of(tolerance, only, timeout, expected_failures, full, quick)
    session = _session(accelerator, registry, options)
    list(session)
    return session.report()


def conformance_tests(
    accelerator: Given,
    /,
    *,
    registry: Registry[Accelerator] | None = None,
    tolerance: float = 1e-4,
    only: Only = None,
    timeout: float = 180,
    expected_failures: File = None,
    full: bool = False,
    quick: bool = False,
) -> Callable[[str], None]:
    """One pytest test for each check: write ``test_acme = conformance_tests("acme")``.

    The options are those of `check_accelerator`. The tests share one child process.
    """
    import pytest

    options = Options.of(tolerance, only, timeout, expected_failures, full, quick)
    # Not before the first test, because a fixture may be what registers the name.
    session = functools.cache(lambda: _session(accelerator, registry, options))
    may_fail = pytest.mark.xfail(reason="it is among the expected failures", strict=False)
    cases = [
        pytest.param(name, marks=[may_fail] * (name in options.expected_failures))
        for name in options.checks
    ]

    @pytest.mark.parametrize("check", cases)
    def test(check: str) -> None:
        result = session().result(check)
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(f"{result}\n\nTo reproduce it:\n{result.reproduction}", pytrace=False)

    return test


def _session(
    accelerator: Given, registry: Registry[Accelerator] | None, options: Options
) -> Session:
    names = accelerators.registry if registry is None else registry
    return Session(Target.of(accelerator, names), options)
