"""What a callable takes: its signature, its init params, and what is wrong with a call."""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter, Signature
from typing import Any, Final, NamedTuple, get_origin

from torchbay.core.messages import did_you_mean, short_repr


class _Required(enum.Enum):  # An enum member is still itself after a copy or a pickle.
    REQUIRED = enum.auto()

    def __repr__(self) -> str:
        return "REQUIRED"

    __str__ = __repr__


# Any: it stands in for a value of whichever type, under every type checker.
#: Marks an init param that `Registry.create` or `Spec.replace` gives later.
REQUIRED: Final[Any] = _Required.REQUIRED


VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def annotated_signature_of(function: Callable[..., object]) -> Signature | None:
    """The signature, or ``None`` where there is none (some C code)."""
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.STRING)
        else:  # noqa: RET505 - type checkers skip the other version's branch only in this form
            return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def signature_of(function: Callable[..., object]) -> Signature | None:
    """The signature less its annotations, as messages show it."""
    signature = annotated_signature_of(function)
    if signature is None:
        return None
    bare = [each.replace(annotation=Parameter.empty) for each in signature.parameters.values()]
    return Signature(bare)


def call_mismatch(actual: Signature, declared: Signature) -> str | None:
    """Why some call that `declared` allows would fail on `actual`; ``None`` if none would."""
    parameters = [each for each in declared.parameters.values() if each.kind not in VARIADIC]
    required = [each for each in parameters if each.default is Parameter.empty]
    for passed in (required, parameters):
        keywords = {each.name: None for each in passed if each.kind is Parameter.KEYWORD_ONLY}
        try:
            actual.bind(*[None] * (len(passed) - len(keywords)), **keywords)
        except TypeError as error:
            return str(error)
    return None


class InitParam(NamedTuple):
    #: The keywords that set it. Only a pydantic field can have several.
    names: tuple[str, ...]
    #: As in `inspect`, but `REQUIRED` if there is none.
    default: object
    #: As it was written, so perhaps a string; ``Parameter.empty`` if there is none.
    annotation: object
    kind: int = Parameter.KEYWORD_ONLY

    @property
    def name(self) -> str:
        return self.names[0]


class Parameters:
    """What can be passed to a factory by name."""

    def __init__(self, named: tuple[InitParam, ...], others: InitParam | None) -> None:
        self.named = named
        #: Its ``**kwargs``, if it has them or if its signature cannot be read.
        self.others = others
        self.by_name = {name: each for each in named for name in each.names}

    @classmethod
    def of(cls, factory: Callable[..., object]) -> Parameters:
        factory = without_type_arguments(factory)
        if isinstance(factory, type) and hasattr(factory, "__pydantic_fields__"):
            return _of_pydantic(factory)
        return _of_signature(factory)

    def of_kind(self, *kinds: int) -> list[InitParam]:
        return [each for each in self.named if each.kind in kinds]

    def unknown(self, name: str) -> str | None:
        """Why the factory does not take this keyword; ``None`` if it does."""
        if name in self.by_name or self.others:
            return None
        return (
            f"it has no init param {short_repr(name)}: it takes {self}."
            f"{did_you_mean(name, self.by_name)}"
        )

    def problems(self, given: Collection[str]) -> list[str]:
        """Every init param that the factory does not take, and every one that it still needs."""
        problems = list(filter(None, map(self.unknown, given)))
        for each in self.named:
            used = [name for name in each.names if name in given]
            if len(used) > 1:
                problems.append(f"its init param {used[0]!r} is given again as {used[1]!r}")
            elif not used and each.default is REQUIRED:
                problems.append(
                    f"its init param {each.name!r} is required: pass {each.name}=..., pass "
                    f"{each.name}=REQUIRED to supply it later, or give it a default"
                )
        return problems

    def merge(self, old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
        """`old` with `new` on top. A new value also replaces an old one under another alias."""
        replaced = {
            alias for name in new if name in self.by_name for alias in self.by_name[name].names
        }
        return {name: old[name] for name in old if name in new or name not in replaced} | dict(new)

    def __str__(self) -> str:
        shown = (
            each.name if each.default is REQUIRED else f"{each.name}={short_repr(each.default)}"
            for each in self.named
        )
        return f"({', '.join(shown)})" if self.named else "none"


def without_type_arguments(factory: Callable[..., object]) -> Callable[..., object]:
    """``Box`` for ``Box[int]``, whose own signature would accept anything."""
    origin = get_origin(factory)
    return origin if isinstance(origin, type) else factory


def _of_signature(function: Callable[..., object]) -> Parameters:
    signature = annotated_signature_of(function)
    if signature is None:
        return Parameters((), InitParam(("kwargs",), None, Parameter.empty))
    named, others = [], None
    for each in signature.parameters.values():
        default = REQUIRED if each.default is Parameter.empty else each.default
        param = InitParam((each.name,), default, each.annotation, each.kind)
        if each.kind not in VARIADIC:
            named.append(param)
        elif each.kind is Parameter.VAR_KEYWORD:
            others = param
    return Parameters(tuple(named), others)


# Any, here and below: pydantic is no dependency, so its classes are known only by their attributes.
def _of_pydantic(model: Any) -> Parameters:
    """A model's signature shows one name for each field, and not always one that works."""
    config = getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
    has_own_init = getattr(model, "__pydantic_custom_init__", False)
    own = _of_signature(model.__init__.__get__(model)) if has_own_init else Parameters((), None)
    if has_own_init and own.others is None:
        return own
    shown = _of_signature(model)
    if getattr(model, "__pydantic_root_model__", False):
        return shown

    fields = []
    for name, field in model.__pydantic_fields__.items():
        names = tuple(dict.fromkeys(_keywords_of(name, field, config)))
        if getattr(field, "init", None) is False or own.by_name.keys() & names:
            continue
        default = field.default if field.default_factory is None else field.default_factory
        if field.is_required():
            # An __init__ of the model's own may fill the field, as pydantic-settings does.
            default = ... if has_own_init else REQUIRED
        kind = shown.by_name[name].kind if name in shown.by_name else Parameter.KEYWORD_ONLY
        fields.append(InitParam(names, default, field.annotation, kind))
    takes_others = config.get("extra") == "allow"
    others = InitParam(("extra",), None, Parameter.empty) if takes_others else None
    return Parameters((*own.named, *fields), others)


def _keywords_of(name: str, field: Any, config: Mapping[str, object]) -> Iterator[str]:
    alias = field.validation_alias or field.alias
    by_alias = alias is not None and config.get("validate_by_alias", True)
    if by_alias:
        for choice in getattr(alias, "choices", [alias]):
            yield choice if isinstance(choice, str) else choice.path[0]
    if not by_alias or config.get("validate_by_name") or config.get("populate_by_name"):
        yield name
