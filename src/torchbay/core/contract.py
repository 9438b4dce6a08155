"""Checking a class or an object against a Protocol or a base class, at run time.

``isinstance`` with a Protocol sees only that names exist. This also compares call signatures.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import TypeVar

import attrs
from typing_extensions import get_protocol_members, is_protocol

from torchbay.core.messages import near_miss, qualified_name
from torchbay.core.signatures import call_mismatch, signature_of

C = TypeVar("C", bound=type)

_ABSENT = object()
_STUB_OPCODES = {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}
_capabilities: dict[type, list[type]] = {}


def optional_for(protocol: type) -> Callable[[C], C]:
    """Declare a Protocol to be a capability: something an implementer of `protocol` may add."""

    def declare(capability: C) -> C:
        _capabilities.setdefault(protocol, []).append(capability)
        return capability

    return declare


@attrs.frozen
class Contract:
    """What a Protocol or a base class asks of its implementers."""

    interface: type

    def problems(self, subject: object, *, is_class: bool) -> list[str]:
        """Everything that is wrong with a class that is to be built, or with a built object."""
        cls = subject if is_class and isinstance(subject, type) else type(subject)
        if isinstance(subject, type) and not is_class and is_protocol(self.interface):
            return [f"it is a class, but an instance is needed: call {subject.__name__}(...)"]
        if not is_protocol(self.interface) and not issubclass(cls, self.interface):
            return [f"it does not subclass {qualified_name(self.interface)}"]

        wanted = dict(_members(self.interface))
        for capability in self._capabilities():
            members = _members(capability)
            # The hooks of one capability come together or not at all.
            if any(_find(subject, name) not in (_ABSENT, None) for name in members):
                wanted.update(members)
        found = (_member_problem(subject, *member, is_class) for member in wanted.items())
        abstract = set(getattr(cls, "__abstractmethods__", ())) - wanted.keys()
        return [
            *filter(None, found),
            *(f"{name} is abstract: implement it" for name in sorted(abstract)),
        ]

    def hooks(self) -> list[str]:
        """The names of the optional members."""
        return [name for capability in self._capabilities() for name in _members(capability)]

    def misspelt_hooks(self, cls: type) -> Iterator[str]:
        """A sentence for each method whose name nearly matches a hook that the class lacks."""
        hooks = self.hooks()
        absent = [name for name in hooks if not hasattr(cls, name)]
        for name in dir(cls):
            if name.startswith("_") or name in hooks or not callable(getattr(cls, name, None)):
                continue
            if meant := near_miss(name, absent):
                yield (
                    f"{qualified_name(cls)}.{name} is not a hook and will never be called. "
                    f"Did you mean {meant!r}?"
                )

    def _capabilities(self) -> list[type]:
        return [each for base in self.interface.__mro__ for each in _capabilities.get(base, ())]


@functools.cache
def _members(interface: type) -> Mapping[str, object]:
    """Each member's declaration; `_ABSENT` for an attribute that is only annotated."""
    if is_protocol(interface):
        names = get_protocol_members(interface)
    else:
        names = getattr(interface, "__abstractmethods__", frozenset())
    return {name: _find(interface, name) for name in sorted(names)}


def _find(subject: object, name: str) -> object:
    if isinstance(subject, type):
        # Not getattr_static, which would offer the metaclass's `__call__` as the class's own.
        return next((vars(base)[name] for base in subject.__mro__ if name in vars(base)), _ABSENT)
    member = inspect.getattr_static(subject, name, _ABSENT)
    if member is _ABSENT or inspect.ismemberdescriptor(member):
        return getattr(subject, name, _ABSENT)
    return member


def _member_problem(subject: object, name: str, declared: object, is_class: bool) -> str | None:
    member = _find(subject, name)
    expected = _as_called(declared)
    if expected is None:
        # An attribute may be set in __init__, so only an instance can lack it.
        return f"the attribute {name} is missing" if member is _ABSENT and not is_class else None

    shape = signature_of(expected) or "(...)"
    cls = subject if isinstance(subject, type) else type(subject)
    if member is _ABSENT and is_class and hasattr(cls, "__getattr__"):
        return None
    if member is _ABSENT:
        typo = near_miss(name, dir(subject))
        return f"{name}{shape} is missing: " + (f"rename {typo} to it" if typo else "define it")
    if _is_inherited_stub(cls, name, member):
        return f"{name}{shape} is missing: the inherited one is only a stub, so define it"

    actual = _as_called(member) if is_class else _as_called_on(subject, name, member)
    if actual is None:
        if is_class and _binds_later(member):
            return None
        return f"{name} must be a method, but it is a {type(member).__name__}"
    if _is_async(actual) != _is_async(expected):
        return f"{name} must {'' if _is_async(expected) else 'not '}be async"
    return _signature_problem(name, member, actual, expected)


def _signature_problem(
    name: str, member: object, actual: Callable[..., object], expected: Callable[..., object]
) -> str | None:
    has, wants = signature_of(actual), signature_of(expected)
    if wants is None:
        return None
    if has is not None and call_mismatch(has, wants) is None:
        return None
    unbound = signature_of(member) if inspect.isfunction(member) else None
    if unbound is not None and "self" not in unbound.parameters:
        positional = (
            each.kind is not Parameter.KEYWORD_ONLY for each in unbound.parameters.values()
        )
        if not any(positional) or call_mismatch(unbound, wants) is None:
            return f"{name}{unbound} has no `self`: add it, or mark the method @staticmethod"
    if has is None:
        return None
    return f"{name}{has} must be callable as {name}{wants}: {call_mismatch(has, wants)}"


def _as_called(member: object) -> Callable[..., object] | None:
    """A class's member as instances will call it; ``None`` if it is not known to be a method."""
    if isinstance(member, staticmethod):
        return member.__func__
    function = member.__func__ if isinstance(member, classmethod) else member
    if inspect.isfunction(function):
        return function.__get__(_ABSENT)
    return member if callable(member) and not _binds_later(member) else None


def _as_called_on(instance: object, name: str, member: object) -> Callable[..., object] | None:
    method = None if isinstance(member, property) else getattr(instance, name)
    return method if callable(method) else None


def _binds_later(member: object) -> bool:
    """Whether it is a descriptor, such as a cached or C method, that only an instance shows."""
    is_property = isinstance(member, property | functools.cached_property)
    return hasattr(type(member), "__get__") and not is_property


def _is_async(function: Callable[..., object]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _is_inherited_stub(cls: type, name: str, member: object) -> bool:
    if getattr(member, "__isabstractmethod__", False):
        return True
    declared = any(is_protocol(base) and vars(base).get(name) is member for base in cls.__mro__)
    if not declared or not inspect.isfunction(member):
        return False
    return all(
        step.opname in _STUB_OPCODES and ("CONST" not in step.opname or step.argval is None)
        for step in dis.get_instructions(member)
    )
