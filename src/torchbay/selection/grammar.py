"""The forms that ``devices`` may take."""

import collections
import itertools
import operator
import re
from collections.abc import Sequence, Set
from typing import Protocol, SupportsIndex, TypeAlias, runtime_checkable

import attrs

from torchbay.core.messages import short_repr
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices

#: What a user may pass as ``devices``.
DevicesArgument: TypeAlias = str | SupportsIndex | Sequence[SupportsIndex | str]

LIMIT = 4096
_LONGEST_TEXT = 32 * LIMIT

_FORMS = (
    "the accepted forms are 'auto' or -1, a count (2 or '2'), a list of indices ([0, 2]), "
    "and a string of indices ('0,2', '0-2', '1,', 'kind:1')"
)
_OVER_LIMIT = f"the limit for a count or an index is {LIMIT}; ask for fewer devices"
_NEGATIVE = f"an index cannot be negative; {_FORMS}"
_ALL = ("auto", "-1")
_ITEM = re.compile(r"(?:(?P<kind>[a-z]\w*):)?(?P<first>[0-9]+)(?:-(?P<last>[0-9]+))?")


@attrs.frozen
class Request:
    #: ``None`` leaves the count to the backend.
    devices: Devices | None
    #: The kind of device, where it was spelt out, as in ``"npu:1"``.
    kind: str | None = None


@runtime_checkable
class _Array(Protocol):
    """A NumPy array or a tensor, neither of which is a Sequence."""

    def __getitem__(self, part: slice, /) -> "_Array": ...
    def tolist(self) -> object: ...


class _RuleError(Exception):
    """The rule that a value breaks. `parse_request` adds the value."""


def parse_request(value: object) -> Request:
    try:
        return _parse_text(value) if isinstance(value, str) else _parse_object(value)
    except _RuleError as rule:
        raise MisconfigurationException(f"devices={short_repr(value)}: {rule}.") from None


def _parse_object(value: object) -> Request:
    if isinstance(value, Set):
        raise _RuleError("a set has no order, but the order assigns the ranks; pass a list")
    if getattr(value, "ndim", None) == 1 and isinstance(value, _Array):
        value = value[: LIMIT + 1].tolist()
    if not isinstance(value, Sequence) or isinstance(value, bytes | bytearray):
        return _count(_integer(value))
    items = list(itertools.islice(value, LIMIT + 1))  # A huge range is never expanded.
    if not any(isinstance(item, str) for item in items):
        return Request(_indices([_integer(item) for item in items]))
    # As from argparse's nargs="+". A list names indices, whatever the type of its items.
    words = [item if isinstance(item, str) else _index_text(item) for item in items]
    if len(words) == 1 and words[0].strip().lower() in _ALL:
        return Request(None)
    if not all(word.strip() for word in words):
        raise _RuleError(_FORMS)
    return _parse_indices(",".join(word.strip().removesuffix(",") for word in words))


def _index_text(item: object) -> str:
    return str(_indices([_integer(item)])[0])


def _parse_text(value: str) -> Request:
    text = value.strip().lower()
    if text in _ALL:
        return Request(None)
    if re.fullmatch("[0-9]+", text):
        return _count(_number(text))
    if re.fullmatch(r"\(\s*[0-9]+\s*\)", text):
        raise _RuleError("this could be a count or an index; write 2 for a count, [2] for an index")
    return _parse_indices(text)


def _parse_indices(value: str) -> Request:
    if len(value) > _LONGEST_TEXT:
        raise _RuleError(_OVER_LIMIT)
    text = " ".join(value.lower().split())
    if text[:1] + text[-1:] in ("[]", "()"):
        if re.search(" -[0-9]", text):  # NumPy prints [0, -1] as "[ 0 -1]", which is no range.
            raise _RuleError(_NEGATIVE)
        text = re.sub(r"""(['"])([^'"]+)\1""", r"\2", text[1:-1])  # As str(["0", "1"]) has them.
    text = re.sub(" ?- ?", "-", text.strip().removesuffix(",").strip())

    indices: list[int] = []
    kinds: set[str] = set()
    for item in re.split(r"\s*,\s*|\s+", text) if text else []:
        match = _ITEM.fullmatch(item)
        if match is None:
            raise _RuleError(_FORMS)
        first, last = _number(match["first"]), _number(match["last"] or match["first"])
        if last < first:
            raise _RuleError(f"the range runs backwards; write '{last}-{first}'")
        if len(indices) + last - first >= LIMIT:
            raise _RuleError(_OVER_LIMIT)
        indices += range(first, last + 1)
        kinds |= {match["kind"]} - {None}
    if len(kinds) > 1:
        raise _RuleError(
            f"a run uses one kind of device; choose one of {short_repr(sorted(kinds))}"
        )
    return Request(_indices(indices), *kinds)


def _number(digits: str) -> int:
    # The length comes first, because int() refuses very long strings with an error of its own.
    significant = digits.lstrip("0") or "0"
    if len(significant) > len(str(LIMIT)) or int(significant) > LIMIT:
        raise _RuleError(_OVER_LIMIT)
    return int(significant)


def _integer(value: object) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, SupportsIndex)
        or getattr(value, "ndim", None)
    ):
        raise _RuleError(_FORMS)
    try:
        return operator.index(value)
    except TypeError:
        raise _RuleError(_FORMS) from None


def _count(count: int) -> Request:
    if count == 0:
        raise _RuleError("a count must be positive; write [0] for device 0")
    if count < -1:
        raise _RuleError(_FORMS)
    if count > LIMIT:
        raise _RuleError(_OVER_LIMIT)
    return Request(None if count == -1 else count)


def _indices(indices: list[int]) -> list[int]:
    if not indices:
        raise _RuleError("no device is listed; list at least one, as in [0], or pass 'auto'")
    if min(indices) < 0:
        raise _RuleError(_NEGATIVE)
    if len(indices) > LIMIT or max(indices) > LIMIT:
        raise _RuleError(_OVER_LIMIT)
    ((index, times),) = collections.Counter(indices).most_common(1)
    if times > 1:
        raise _RuleError(f"index {index} repeats; list each device once")
    return indices
