"""The lists and mappings of a config: as a parser gives them, or written as text."""

import json
import sys
from collections.abc import Collection, Mapping, MutableSequence

from torchbay.core.config.problems import InvalidValueError, Problem, invalid
from torchbay.core.messages import package_of

DEEPEST = 32
MOST_VALUES = 1_000_000


def parsers_of(*mappings: object) -> set[str]:
    """The packages, such as tomlkit or omegaconf, whose classes a config's own mappings have."""
    return {package_of(type(each)) for each in mappings} - sys.stdlib_module_names


def plain_data(config: object, parsers: Collection[str] = ()) -> object:
    """A copy with dicts and lists for the containers of those parsers. Others keep their class."""
    count = 0

    def copy(value: object, depth: int) -> object:
        nonlocal count
        count += 1
        # YAML's anchors can make a short file cyclic, or stand for billions of values.
        if depth > DEEPEST or count > MOST_VALUES:
            rule = f"at most {DEEPEST} levels of nesting and {MOST_VALUES:,} values"
            raise InvalidValueError(Problem(f"a config may have {rule}, and no cycles."))
        plain: object
        if isinstance(value, Mapping):
            plain = {key: copy(item, depth + 1) for key, item in value.items()}
        elif isinstance(value, MutableSequence | tuple) and not isinstance(value, bytearray):
            items = [copy(item, depth + 1) for item in value]
            plain = tuple(items) if isinstance(value, tuple) else items
        else:
            return value
        # Another container comes from the program, and was gone through only to be measured.
        is_data = type(value) is type(plain) or package_of(type(value)) in parsers
        return plain if is_data else value

    return copy(config, 0)


def as_list(value: object) -> list[object]:
    """The items of a list, or of text such as ``[1, 2]``, ``(1, 2)`` or ``1,2``."""
    if isinstance(value, MutableSequence | tuple | set | frozenset):
        return list(value)
    if not isinstance(value, str):
        raise invalid(value, "must be a list")
    text = value.strip()
    if isinstance(parsed := _from_json(text), list):
        return parsed
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    if set(text) & set("[](){}'\""):
        raise invalid(value, 'must be a list. As text, write it in JSON, as in ["a", "b"]')
    return [item.strip() for item in text.removesuffix(",").split(",")] if text else []


def as_dict(value: object) -> dict[object, object]:
    """A mapping, or one written in JSON."""
    parsed = _from_json(value) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        hint = '. As text, write it in JSON, as in {"size": 2}' if isinstance(value, str) else ""
        raise invalid(value, f"must be a mapping{hint}")
    return dict(parsed.items())


def _from_json(text: str) -> object:
    """``None`` if it is not JSON, for the caller to say what it expected."""
    try:
        return plain_data(json.loads(text))
    except (ValueError, RecursionError):
        return None
