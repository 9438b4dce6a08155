"""How a script's run went, as text, as JSON and as an exit status."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import attrs

if TYPE_CHECKING:
    from torchbay.testing.comparison import Comparison

#: From each operator to the user's lines that called it.
Lines: TypeAlias = Mapping[str, Sequence[str]]

_MOST_LINES = 3


@attrs.frozen(kw_only=True)
class Operators:
    """What the comparison with the CPU found."""

    used_device: bool
    calls: int
    wrong: Lines
    missing: Lines
    fallbacks: Lines
    #: For each wrong or missing operator, the first call that showed it.
    details: Mapping[str, str]
    rounded: Mapping[str, str]
    unchecked: Sequence[str]

    @classmethod
    def of(cls, comparison: Comparison, *, was_used: bool) -> Operators:
        return cls(
            used_device=was_used,
            calls=comparison.compared.total(),
            wrong=comparison.wrong,
            missing=comparison.missing,
            fallbacks=comparison.fallbacks,
            details={each.operator: each.detail for each in reversed(comparison.mismatches)},
            rounded=comparison.rounded,
            unchecked=sorted(comparison.unchecked),
        )

    @classmethod
    def merged(cls, parts: Sequence[Operators]) -> Operators:
        return cls(
            used_device=all(each.used_device for each in parts),
            calls=sum(each.calls for each in parts),
            wrong=_joined(each.wrong for each in parts),
            missing=_joined(each.missing for each in parts),
            fallbacks=_joined(each.fallbacks for each in parts),
            details={name: text for each in parts[::-1] for name, text in each.details.items()},
            rounded={name: form for each in parts for name, form in each.rounded.items()},
            unchecked=sorted({name for each in parts for name in each.unchecked}),
        )

    @property
    def passed(self) -> bool:
        return self.used_device and not (self.wrong or self.missing)

    def lists(self) -> Iterator[str]:
        """The worst come last, where a terminal still shows them."""
        if self.unchecked:
            yield f"\nNot compared: {', '.join(self.unchecked)}"
        for name, form in self.rounded.items():
            yield f"{name} multiplies float32 in {form}, which is allowed."
        groups = {
            "Through a fallback": self.fallbacks,
            "Missing": self.missing,
            "Wrong": self.wrong,
        }
        for heading, operators in groups.items():
            if operators:
                yield f"\n{heading}:"
            for name, lines in sorted(operators.items()):
                more = f" and {len(lines) - _MOST_LINES} more" * (len(lines) > _MOST_LINES)
                yield f"  {name} at {', '.join(map(_relative, lines[:_MOST_LINES]))}{more}"
                if operators is not self.fallbacks:
                    yield f"    {self.details[name]}"


@attrs.frozen(kw_only=True)
class Findings:
    #: Those of the copies that ran to an end of their own.
    devices: tuple[str, ...]
    script_status: int
    #: ``None`` where they were not counted.
    steps: int | None
    was_stopped: bool
    operators: Operators | None

    @classmethod
    def merged(cls, copies: Sequence[Findings], script_status: int) -> Findings:
        compared = [each.operators for each in copies if each.operators]
        return cls(
            devices=tuple(device for each in copies for device in each.devices),
            script_status=script_status,
            steps=min((each.steps for each in copies if each.steps is not None), default=None),
            was_stopped=any(each.was_stopped for each in copies),
            operators=Operators.merged(compared) if compared else None,
        )

    @property
    def status(self) -> int:
        return self.script_status or int(bool(self.operators and not self.operators.passed))

    def as_json(self) -> dict[str, object]:
        fields = attrs.asdict(self)
        operators = fields.pop("operators") or {}
        return {"passed": not self.status, **fields, **operators}

    def text(self) -> str:
        """Empty for a plain run, whose output is the script's alone."""
        ending = "was stopped" if self.was_stopped else "ended"
        if self.script_status:
            ending = f"failed with status {self.script_status}"
        summary = f"The script {ending} after {self.steps} optimizer step(s)."
        if (found := self.operators) is None:
            return summary * self.was_stopped
        devices = ", ".join(self.devices)
        if found.used_device:
            verdict = (
                f"Operators on {devices}: {len(found.wrong)} wrong, {len(found.missing)} missing, "
                f"{len(found.fallbacks)} through a fallback.\n{found.calls} calls were compared "
                "with the CPU, with only the values that this run had."
            )
        elif self.script_status:
            verdict = f"It had not used {devices} yet."
        else:
            verdict = (
                f"The script never used {'one of ' * (len(self.devices) > 1)}{devices}. Let it "
                'take its device from accelerator="auto" or from torch.accelerator.'
            )
        return "\n".join([*found.lists(), "", summary, verdict])


def _joined(parts: Iterable[Lines]) -> Lines:
    joined: dict[str, list[str]] = {}
    for part in parts:
        for name, lines in part.items():
            joined[name] = list(dict.fromkeys([*joined.get(name, ()), *lines]))
    return joined


def _relative(line: str) -> str:
    path = Path(line)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else line
