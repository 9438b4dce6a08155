"""The parts of a helpful message: names, lists, and guesses at what a misspelling meant."""

import inspect
import reprlib
import warnings
from collections.abc import Collection, Iterable, Sequence

from torchbay.core.secrets import HIDDEN, is_secret_name, safe_repr

_SHORT_NAME = 8
_LONGEST_VALUE = 200
_LONGEST_ERROR = 2000
_MOST_PROBLEMS = 50


class _Shown:
    """Text that is its own repr."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxtuple = self.maxlist = self.maxset = self.maxfrozenset = self.maxdict = 16
        self.maxstring = self.maxother = _LONGEST_VALUE

    def repr_int(self, x: int, level: int) -> str:
        # repr() takes quadratic time on a huge number, and then refuses it.
        return repr(x) if x.bit_length() <= 128 else f"<a number of {x.bit_length()} bits>"

    # Secrets are hidden before the text is cut, which would leave a part of one.
    def repr_dict(self, x: dict[object, object], level: int) -> str:
        hidden = {
            key: _Shown(HIDDEN)
            for key, value in x.items()
            if isinstance(value, str | bytes) and is_secret_name(key)
        }
        return super().repr_dict(x | hidden if hidden else x, level)

    def repr_instance(self, x: object, level: int) -> str:
        try:
            text = safe_repr(x)
        except Exception:  # noqa: BLE001 - a broken repr must not hide the error that shows it
            text = f"<{type(x).__name__} instance at {id(x):#x}>"
        return super().repr_instance(_Shown(text), level)


def short_repr(value: object) -> str:
    """A repr of at most 200 characters, however huge, deep or cyclic the value is.

    Text that it holds under a name such as ``api_key`` is hidden.
    """
    return _shorten(_ShortRepr().repr(value), _LONGEST_VALUE)


def _shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def qualified_name(thing: object) -> str:
    """``module.Name`` for a class or a function, else a short repr."""
    name = getattr(thing, "__qualname__", None)
    if not isinstance(name, str):
        return short_repr(thing)
    module = getattr(thing, "__module__", None)
    return name if module in (None, "builtins") else f"{module}.{name}"


def package_of(thing: object) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def describe_error(error: BaseException) -> str:
    return _shorten(f"{type(error).__name__}: {error}", _LONGEST_ERROR)


def listed(headline: str, problems: Iterable[str]) -> str:
    lines = list(problems)
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"and {len(lines) - _MOST_PROBLEMS} more"]
    return "\n  - ".join([f"{headline}:", *lines])


def first_names(names: Sequence[str], most: int = 5) -> str:
    """The first `most` names with commas between them, and "and more" if any were left out."""
    return ", ".join([*names[:most], "and more"] if len(names) > most else names)


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in torchbay the call is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torchbay":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest known name; or nothing."""
    import difflib  # Only errors need it, and `import torchbay` has a time budget.

    spellings = {candidate.lower(): candidate for candidate in known}
    text = name[:_LONGEST_VALUE] if isinstance(name, str) else short_repr(name)
    nearest = difflib.get_close_matches(text.strip().lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def near_miss(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` misses by a letter or two, if there is one.

    This is stricter than `did_you_mean`, because it judges names that may well be meant:
    a short name gets one edit only, so that ``step`` is not taken for ``setup``.
    """
    for edits in (1, 2):
        for candidate in known:
            if (edits == 1 or len(candidate) >= _SHORT_NAME) and _within(name, candidate, edits):
                return candidate
    return None


def _within(left: str, right: str, edits: int) -> bool:
    """Whether that many letters added, dropped, changed or swapped turn one into the other."""
    if abs(len(left) - len(right)) > edits:
        return False
    while left and right and left[0] == right[0]:
        left, right = left[1:], right[1:]
    if not left or not right:
        return True
    rests = [(left[1:], right), (left, right[1:]), (left[1:], right[1:])]
    if left[:2] == right[1::-1]:
        rests.append((left[2:], right[2:]))
    return edits > 0 and any(_within(*rest, edits - 1) for rest in rests)
