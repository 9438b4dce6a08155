"""One run of the kit: the order of the checks, and which of them reports each fault."""

import re
import weakref
from collections.abc import Iterator, Sequence

from torchbay.testing.checks import opinfo
from torchbay.testing.checks.table import CHECKS, GATES, KERNEL_REMEDY, Check, check_named
from torchbay.testing.report import CheckResult, Coverage, Fault, Report, Status
from torchbay.testing.running.execution import Executor
from torchbay.testing.running.options import Options
from torchbay.testing.running.target import Target

#: What torch adds to an operator's name for its kernels, as in ``native_layer_norm_backward``.
_AFFIXES = re.compile(r"^_?(native_)?|(_with_indices|_dense|_legit)?(_forward|_backward.*)?_?$")
_MOST_NAMES = 20


def _key(fault: Fault) -> str:
    """A crash is reported even in an operator that is known to give wrong values."""
    name = str(fault.operator)
    # Without the overload, because a check ends at its first crash and never reaches the others.
    return f"{name.rpartition('.')[0]} (fatal)" if fault.is_fatal else name


class Session:
    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._options = target, options
        self._executor = Executor(target, options.tolerance, options.timeout)
        weakref.finalize(self, self._executor.close)
        self._results: dict[str, CheckResult] = {}
        self._started: set[str] = set()
        #: For each wrong operator, the one check that fails because of it.
        self._charged: dict[str, str] = {}
        #: The checks that were skipped because of another's result.
        self._unjudged: list[str] = []
        self._coverage = Coverage()

    def __iter__(self) -> Iterator[CheckResult]:
        """Run every check, and give each result as it comes."""
        try:
            for name in self._options.checks:
                given = len(self._results)
                self.result(name)
                yield from list(self._results.values())[given:]
        finally:
            self._executor.close()

    def result(self, name: str) -> CheckResult:
        if name not in self._results:
            self._started.add(name)
            try:
                self._results[name] = self._judge(check_named(name))
            except BaseException:
                self._executor.close()  # The child may still be busy with this check.
                raise
            if name == self._options.checks[-1]:
                self._executor.close()
        return self._results[name]

    def report(self) -> Report:
        return Report(self._target.name, tuple(self._results.values()), tuple(self._notes()))

    def _judge(self, check: Check) -> CheckResult:
        for gate in map(self.result, check.gates):
            if gate.status != "passed":
                why = gate.detail if gate.status == "skipped" else f"the {gate.name} check failed"
                self._unjudged.append(check.name)
                return self._result(check, "skipped", why)
        outcome = self._executor.run(check.name)
        self._coverage.add(outcome.coverage)
        if outcome.status != "failed":
            return self._result(check, outcome.status, outcome.detail)
        self._charge(check.name, outcome.faults)
        charged = {each: self._charged.get(_key(each), check.name) for each in outcome.faults}
        # A gate always fails. If it were skipped, a run that judged nothing could pass.
        own = [each for each, name in charged.items() if name == check.name or check.name in GATES]
        if own:
            detail = " ".join(f"{fault.detail.rstrip('.')}." for fault in own)
            return self._result(check, "failed", detail, own[0])
        self._unjudged.append(check.name)
        causes = " and ".join(f"{fault.operator} (see {name})" for fault, name in charged.items())
        return self._result(check, "skipped", f"it cannot be checked, because it uses {causes}")

    def _charge(self, check: str, faults: Sequence[Fault]) -> None:
        """Charge each operator to its own check if that finds it wrong too, or else to this one."""
        owners = {
            _key(each): _AFFIXES.sub("", each.operator.split(".")[1])
            for each in faults
            if each.operator
        }
        for key, owner in owners.items():
            if owner == check:
                self._charged.setdefault(key, check)
        for key, owner in owners.items():
            is_due = owner in self._options.checks and owner not in self._started
            if is_due and check in CHECKS and CHECKS[owner].group == "operators":
                self.result(owner)
            self._charged.setdefault(key, check)

    def _result(
        self, check: Check, status: Status, detail: str, fault: Fault | None = None
    ) -> CheckResult:
        remedy = script = ""
        if fault:
            remedy = KERNEL_REMEDY if fault.operator else check.remedy
            is_full = check.name.startswith(opinfo.PREFIX)
            script = (
                self._target.script(fault.reproduction)
                if fault.reproduction
                else self._target.script_for(check.name, self._options.tolerance, full=is_full)
            )
        is_listed = check.name in self._options.expected_failures
        return CheckResult(check.name, status, detail, remedy, check.group, script, is_listed)

    def _notes(self) -> Iterator[str]:
        coverage, results = self._coverage, self._results.values()
        if len(results) < self._options.available:
            yield f"Only {len(results)} of the {self._options.available} checks were chosen."
        if coverage.device_type == "cpu":
            yield (
                "This backend's devices are the CPU. The CPU was compared with itself, which says "
                "nothing about any chip."
            )
        elif coverage.operators:
            types = f", with samples in {', '.join(sorted(coverage.dtypes))}" * bool(
                coverage.dtypes
            )
            yield (
                f"{coverage.calls} calls of {len(coverage.operators)} operators on the first "
                f"{coverage.device_type} device were compared with the CPU{types}."
            )
        else:
            yield "No operator was compared with the CPU."
        if coverage.roundings:
            formats = " or ".join(sorted(coverage.roundings))
            yield f"The device multiplies float32 in {formats}, and the checks allowed for that."
        if reason := self._executor.why_in_process:
            yield f"The checks ran in this process, with no time limit: {reason}."
        if self._unjudged and self._results["availability"].status == "passed":
            names = ", ".join(self._unjudged[:_MOST_NAMES])
            more = " and others" * (len(self._unjudged) > _MOST_NAMES)
            yield (
                f"{len(self._unjudged)} check(s) were skipped because another did not pass, "
                f"and may hide further faults: {names}{more}."
            )
        listed = [each for each in results if each.is_expected_to_fail]
        stale = [each.name for each in listed if each.status != "failed"]
        if stale := [name for name in stale if name not in self._unjudged]:
            yield f"These expected failures no longer fail: {', '.join(stale)}."
