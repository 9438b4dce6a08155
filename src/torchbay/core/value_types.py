"""Checking the values of init params against their annotations, where the answer is certain."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args, get_origin

from torchbay.core.hints import evaluated, is_literal, is_union
from torchbay.core.messages import qualified_name, short_repr
from torchbay.core.signatures import REQUIRED, InitParam, Parameters, callee_of

#: What each builtin scalar stands for in an annotation, as type checkers read it.
_SCALARS: dict[object, tuple[type, ...]] = {
    **{each: (each,) for each in (type(None), bool, int, str, bytes)},
    float: (float, int),
    complex: (complex, float, int),
}
#: A value of any other class may stand in for one of these, as a tensor does for a float.
_JUDGED = (type(None), int, float, complex, str, bytes, enum.Enum)


class Expected(NamedTuple):
    """An annotation, as the members of one union."""

    text: str
    classes: tuple[type, ...] = ()
    literals: tuple[object, ...] = ()
    #: What the items are, for each kind of list.
    lists: tuple[Expected, ...] = ()

    def accepts(self, value: object) -> bool:
        if isinstance(value, self.classes) or value is REQUIRED:
            return True
        if isinstance(value, list):
            return any(all(map(item.accepts, value)) for item in self.lists)
        if isinstance(value, _JUDGED):
            return any(
                isinstance(value, type(each))
                and isinstance(value, bool) == isinstance(each, bool)
                and value == each
                for each in self.literals
            )
        # Code that only reads a list works as well on a tuple.
        return bool(self.lists) or type(value) not in (tuple, set, dict)


_ANYTHING = Expected("Any", (object,))


class ValueTypes:
    """The types of one factory's init params. Each annotation is evaluated when first needed."""

    def __init__(self, factory: Callable[..., object], parameters: Parameters) -> None:
        self._factory, self._parameters = factory, parameters
        self._known: dict[tuple[str, ...], Expected] = {}

    def problems(self, values: Mapping[str, object]) -> list[str]:
        """A sentence, in mypy's words, for each value that is certainly of the wrong type."""
        problems = []
        for name, value in values.items():
            param = self._parameters.by_name.get(name, self._parameters.others)
            # A default is right even if it contradicts the annotation, as in `size: int = None`.
            if param is None or value is REQUIRED or value is param.default:
                continue
            if not (expected := self.expected(param)).accepts(value):
                is_shown = bool(expected.literals) and not self._parameters.is_secret(name)
                callee = qualified_name(callee_of(self._factory)).rpartition(".")[2]
                problems.append(
                    f'Argument "{name}" to "{callee}" has incompatible type '
                    f'"{_type_text(value, is_shown)}"; expected "{expected.text}"'
                )
        return problems

    def expected(self, param: InitParam) -> Expected:
        if param.names not in self._known:
            self._known[param.names] = self._read(param)
        return self._known[param.names]

    def _read(self, param: InitParam) -> Expected:
        if param.annotation is inspect.Parameter.empty or _may_convert(self._factory):
            return _ANYTHING
        try:
            return _expected(evaluated(self._factory, param.name, param.annotation))
        except Exception:  # noqa: BLE001 - it cannot be evaluated or is recursive, so is not certain
            return _ANYTHING


def _may_convert(factory: Callable[..., object]) -> bool:
    """Whether other code gets the values first, as pydantic's does, and may take more types."""
    called = callee_of(factory)
    return any(
        hasattr(each, mark)
        for each in (called, inspect.getattr_static(called, "__init__", None))
        for mark in ("__pydantic_fields__", "__signature__", "__wrapped__")
    )


# Any: an annotation is whatever the typing module makes of it.
def _expected(hint: Any) -> Expected:
    origin: object = get_origin(hint)
    arguments = get_args(hint)
    if type(hint).__name__ == "TypeAliasType":  # typing's, or its backport.
        return _expected(hint.__value__)
    if is_literal(hint):
        return Expected(f"Literal[{', '.join(map(_literal_text, arguments))}]", literals=arguments)
    if is_union(hint):
        members = [_expected(each) for each in arguments]
        if _ANYTHING in members:
            return _ANYTHING
        return Expected(
            " | ".join(each.text for each in members),
            tuple(cls for each in members for cls in each.classes),
            tuple(literal for each in members for literal in each.literals),
            tuple(item for each in members for item in each.lists),
        )
    if origin is list and arguments and (item := _expected(arguments[0])) is not _ANYTHING:
        return Expected(f"list[{item.text}]", lists=(item,))
    if hint in _SCALARS or isinstance(hint, enum.EnumMeta):
        return Expected(_class_text(hint), _SCALARS.get(hint, (hint,)))
    return _ANYTHING


def _type_text(value: object, as_literal: bool) -> str:
    if as_literal and isinstance(value, int | str | bytes | enum.Enum):
        return f"Literal[{_literal_text(value)}]"
    if isinstance(value, list) and value:
        classes = dict.fromkeys(_class_text(type(each)) for each in value)
        return f"list[{' | '.join(classes)}]"
    return _class_text(type(value))


def _class_text(cls: type) -> str:
    return "None" if cls is type(None) else cls.__name__


def _literal_text(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return short_repr(value)
