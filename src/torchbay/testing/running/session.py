"""One run of the kit: the order of the checks, and which of them reports each fault."""

import collections
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence

import attrs

from torchbay.testing.checks import opinfo
from torchbay.testing.checks.outcomes import REMEDIES, Fault, Observations, Outcome
from torchbay.testing.checks.table import CHECKS, GATES, Check, check_named
from torchbay.testing.comparison.differences import ROUNDED_TOLERANCES
from torchbay.testing.report import CheckResult, Report, Status
from torchbay.testing.running.execution import Executor
from torchbay.testing.running.options import QUICK_LEAVES_OUT, Options
from torchbay.testing.running.target import Target

#: What torch adds to an operator's name for its kernels, as in ``native_layer_norm_backward``.
_AFFIXES = re.compile(r"^_?(native_)?|(_with_indices|_dense|_legit)?(_forward|_backward.*)?_?$")
_MOST_NAMES = 20


def _keys(fault: Fault) -> tuple[str, ...]:
    """Faults that share one of these have one cause."""
    if fault.operator is None:
        return fault.causes
    # A crash is reported even in an operator that is known to give wrong values. It goes without
    # the overload, because a check ends at its first crash and never reaches the others.
    return (f"{fault.operator.rpartition('.')[0]} (fatal)" if fault.is_fatal else fault.operator,)


def _owner(operator: str) -> str:
    """The name that the operator's own check would have."""
    return _AFFIXES.sub("", operator.split(".")[1])


def _falls_back(check: str, fallbacks: Mapping[str, bool]) -> bool | None:
    """The check's own forward operator decides, and not those that its samples use on the way."""
    own = [each for each in fallbacks if _owner(each) == check and not each.endswith("out")]
    forward = [each for each in own if "backward" not in each]
    functional = [each for each in forward if not each.split(".")[1].endswith("_")]
    deciding = functional or forward or list(fallbacks)
    return any(fallbacks[each] for each in deciding) if deciding else None


class Session:
    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._options = target, options
        self._executor = Executor(target, options.tolerance, options.timeout, options.is_quick)
        weakref.finalize(self, self._executor.close)
        self._results: dict[str, CheckResult] = {}
        self._started: set[str] = set()
        #: For each wrong operator or other cause, the one check that fails because of it.
        self._charged: dict[str, str] = {}
        #: The checks that were skipped because of another's result.
        self._unjudged: list[str] = []
        #: For each failed check, those that it keeps from passing.
        self._blocked: dict[str, list[str]] = collections.defaultdict(list)
        self._seen: list[Observations] = []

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
        results = [
            attrs.evolve(each, blocks=self._blocked_models(name))
            for name, each in self._results.items()
        ]
        readiness = {user: lacks for each in self._seen for user, lacks in each.readiness.items()}
        left_out = QUICK_LEAVES_OUT * self._options.is_quick
        return Report(self._target.name, tuple(results), tuple(self._notes()), readiness, left_out)

    def _blocked_models(self, check: str) -> tuple[str, ...]:
        blocked = dict.fromkeys(self._blocked[check])
        return tuple(name for name in blocked if check_named(name).group == "models")

    def _judge(self, check: Check) -> CheckResult:
        if obstacle := self._obstacle(check):
            self._unjudged.append(check.name)
            if obstacle.status == "skipped":
                return self._result(check, "skipped", obstacle.detail)
            self._blocked[obstacle.name].append(check.name)
            return self._result(check, "skipped", f"the {obstacle.name} check failed")
        outcome = self._executor.run(check.name)
        self._seen.append(outcome.seen)
        if outcome.status != "failed":
            return self._result(check, outcome.status, outcome.detail, outcome)
        self._charge(check.name, outcome.faults)
        charged = {each: self._culprit(each, check.name) for each in outcome.faults}
        for name in {*charged.values()} - {check.name}:
            self._blocked[name].append(check.name)
        # A gate always fails. If it were skipped, a run that judged nothing could pass.
        own = [each for each, name in charged.items() if name == check.name or check.name in GATES]
        if own:
            detail = " ".join(f"{fault.detail.rstrip('.')}." for fault in own)
            return self._failure(check, detail, outcome, own[0])
        self._unjudged.append(check.name)
        causes = " and ".join(
            f"{fault.operator or 'what has failed before'} (see {name})"
            for fault, name in charged.items()
        )
        detail = f"it cannot be checked, because it uses {causes}"
        return self._result(check, "skipped", detail, outcome)

    def _obstacle(self, check: Check) -> CheckResult | None:
        """The result that keeps a check from running, if one does."""
        for gate in map(self.result, check.gates):
            if gate.status != "passed":
                return gate
        if check.follows and check.follows in self._options.checks:
            earlier = self.result(check.follows)
            return earlier if earlier.status == "failed" else None
        return None

    def _charge(self, check: str, faults: Sequence[Fault]) -> None:
        """Charge each operator to its own check if that finds it wrong too, or else to this one."""
        owners = {_keys(each)[0]: _owner(each.operator) for each in faults if each.operator}
        for key, owner in owners.items():
            if owner == check:
                self._charged.setdefault(key, check)
        for key, owner in owners.items():
            is_due = owner in self._options.checks and owner not in self._started
            if is_due and check in CHECKS and CHECKS[owner].group == "operators":
                self.result(owner)
            self._charged.setdefault(key, check)
        for fault in faults:
            if self._culprit(fault, check) == check:
                self._charged |= dict.fromkeys(_keys(fault), check)

    def _culprit(self, fault: Fault, otherwise: str) -> str:
        return next((self._charged[key] for key in _keys(fault) if key in self._charged), otherwise)

    def _result(
        self, check: Check, status: Status, detail: str, outcome: Outcome | None = None
    ) -> CheckResult:
        seen = outcome.seen if outcome else Observations()
        fallback = _falls_back(check.name, seen.fallbacks) if check.group == "operators" else None
        others = [name for name, it in seen.fallbacks.items() if it and _owner(name) == check.name]
        if status == "passed" and others and not fallback:
            detail += f"; {', '.join(sorted(others))} ran through a fallback"
        return CheckResult(
            check.name,
            status,
            detail,
            group=check.group,
            is_expected_to_fail=check.name in self._options.expected_failures,
            seconds=outcome.seconds if outcome else 0.0,
            fallback=fallback,
            device_seconds=seen.device_seconds,
            cpu_seconds=seen.cpu_seconds,
            cells=tuple(seen.cells),
        )

    def _failure(self, check: Check, detail: str, outcome: Outcome, fault: Fault) -> CheckResult:
        # The remedies of these groups speak of wrong values.
        is_about_values = check.group in ("operators", "models")
        remedy = fault.remedy or (
            REMEDIES[fault.kind] if is_about_values and fault.kind != "wrong" else check.remedy
        )
        is_full = check.name.startswith(opinfo.PREFIX)
        script = (
            self._target.script(fault.reproduction)
            if fault.reproduction
            else self._target.script_for(check.name, self._options.tolerance, full=is_full)
        )
        result = self._result(check, "failed", detail, outcome)
        fallback = None if fault.kind == "missing" else result.fallback
        return attrs.evolve(
            result, remedy=remedy, reproduction=script, kind=fault.kind, fallback=fallback
        )

    def _notes(self) -> Iterator[str]:
        seen, results = self._seen, self._results.values()
        if len(results) < self._options.available:
            yield f"Only {len(results)} of the {self._options.available} checks were chosen."
        device_type = next((each.device_type for each in seen if each.device_type), None)
        if device_type == "cpu":
            yield (
                "This backend's devices are the CPU. The CPU was compared with itself, which says "
                "nothing about any chip."
            )
        elif operators := {name for each in seen for name in each.operators}:
            dtypes = ", ".join(sorted({name for each in seen for name in each.dtypes}))
            yield (
                f"{sum(each.calls for each in seen)} calls of {len(operators)} operators on the "
                f"{device_type} device were compared with the CPU"
                f"{f', with samples in {dtypes}' * bool(dtypes)}."
            )
        else:
            yield "No operator was compared with the CPU."
        for warning in dict.fromkeys(text for each in seen for text in each.warnings):
            yield f"A warning came up: {warning}"
        # The coarsest, because a result of one element can match a finer format by chance.
        if formats := {name for each in seen for name in each.roundings}:
            coarsest = max(formats, key=ROUNDED_TOLERANCES.__getitem__)
            yield f"The device multiplies float32 in {coarsest}, and the checks allowed for that."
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
