"""Keeping keys, tokens and passwords out of reprs and messages."""

import collections
import contextlib
import functools
import itertools
import os
import re
import types
from collections.abc import Collection, Iterator

import attrs

HIDDEN = "<hidden>"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ANYWHERE = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|authorization|connection_string"
)
_AT_THE_END = re.compile(r"(api|access|auth|private)?(key|token)|auth|pwd|pass|cookie|dsn")
#: A key or a token of these kinds is data, as in ``sort_key`` and ``pad_token``.
_HARMLESS = {"bos", "cache", "cls", "eos", "mask", "pad", "per", "public", "sep", "sort", "unk"}
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_MOST_PARTS = 10_000
#: A shorter secret is hidden only in quotes, because its letters also occur by chance.
_DISTINCTIVE = 6


def is_secret_name(name: object) -> bool:
    """Whether a name such as ``api_key``, ``hfToken`` or ``db_password`` says so."""
    words = [each.lower() for each in _WORD.findall(name[-200:])] if isinstance(name, str) else []
    if _ANYWHERE.search("_".join(words)) or words[-2:] in (["api", "keys"], ["access", "tokens"]):
        return True
    return bool(words and _AT_THE_END.fullmatch(words[-1])) and _HARMLESS.isdisjoint(words[-2:])


def hidden_fields(factory: object) -> set[str]:
    """The names and aliases of the fields that a class leaves out of its repr."""
    # A class method is taken to pass its keywords on to its class.
    cls = factory.__self__ if isinstance(factory, types.MethodType) else factory
    if not isinstance(cls, type):
        return set()
    fields = [
        *getattr(cls, "__dataclass_fields__", {}).items(),
        *getattr(cls, "__pydantic_fields__", {}).items(),
        *((each.name, each) for each in (attrs.fields(cls) if attrs.has(cls) else ())),
    ]
    return {
        alias
        for name, field in fields
        if field.repr is False
        for alias in (name, getattr(field, "alias", None) or name)
    }


def secrets_in(value: object, *, is_secret: bool = False) -> set[str | bytes]:
    """The text that a value holds under secret names, in the parts of it that are nearest."""
    found: set[str | bytes] = set()
    queue, room = collections.deque([(value, is_secret)]), _MOST_PARTS
    while queue:
        each, is_secret = queue.popleft()
        if isinstance(each, str | bytes):
            found.update([each] if is_secret and each else [])
            found.update(_URL_PASSWORD.findall(each[:_MOST_PARTS]) if isinstance(each, str) else [])
            continue
        hidden = hidden_fields(type(each))
        for name, part in itertools.islice(_parts(each), room):
            # What a field left out of a repr holds is no secret for that alone: it may be a model.
            is_hidden_text = isinstance(part, str | bytes) and name in hidden
            queue.append((part, is_secret or is_hidden_text or is_secret_name(name)))
            room -= 1
    return found


def without(secrets: Collection[str | bytes], text: str) -> str:
    """The text, with each of the secrets hidden."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(repr(secret), HIDDEN)
        if isinstance(secret, str) and len(secret) >= _DISTINCTIVE:
            text = text.replace(secret, HIDDEN)
    return text


def safe_repr(value: object) -> str:
    """The whole repr, less the secrets inside the value."""
    return without(secrets_in(value), repr(value))


def _parts(value: object) -> Iterator[tuple[object, object]]:
    """What a value holds, each with its name or ``None``. No code of the user's is run."""
    cls = type(value)
    if issubclass(cls, type | types.ModuleType | types.FunctionType):
        return
    if isinstance(value, functools.partial):
        yield from value.keywords.items()
    if issubclass(cls, dict):
        yield from dict.items(value)  # type: ignore[arg-type]  # Its class was tested.
    elif cls is types.MappingProxyType or value is os.environ:
        yield from value.items()  # type: ignore[attr-defined]  # Its class was tested.
    if type(value) is tuple and len(value) == 2 and is_secret_name(value[0]):  # Such as a header.
        yield value[0], value[1]
    for base in (list, tuple):
        if issubclass(cls, base):
            names = itertools.chain(getattr(cls, "_fields", ()), itertools.repeat(None))
            yield from zip(names, base.__iter__(value), strict=False)  # type: ignore[arg-type]
    slots = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ())]
    for name in dict.fromkeys(["__dict__", *slots]):
        with contextlib.suppress(AttributeError):
            part = object.__getattribute__(value, name)
            yield from list(part.items()) if name == "__dict__" else [(name, part)]
