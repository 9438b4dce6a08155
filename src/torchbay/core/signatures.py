"""What a callable takes: its signature, its init params, and what is wrong with a call."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter, Signature
from typing import Any, Final, NamedTuple, get_origin

from torchbay.core.messages import did_you_mean, short_repr
from torchbay.core.secrets import HIDDEN, hidden_fields, is_secret_name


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

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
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

    def __init__(
        self, named: tuple[InitParam, ...], others: InitParam | None, factory: object = None
    ) -> None:
        self.named = named
        #: Its ``**kwargs``, if it has them or if its signature cannot be read.
        self.others = others
        self.by_name = {name: each for each in named for name in each.names}
        self._factory = factory

    @classmethod
    def of(cls, factory: Callable[..., object]) -> Parameters:
        factory = without_type_arguments(factory)
        is_model = isinstance(factory, type) and hasattr(factory, "__pydantic_fields__")
        found = _of_pydantic(factory) if is_model else _of_signature(factory)
        return cls(found.named, found.others, callee_of(factory))

    def is_secret(self, name: str) -> bool:
        """Whether its field has ``repr=False``, or its name says that it is a secret."""
        names = self.by_name[name].names if name in self.by_name else (name,)
        return any(map(is_secret_name, names)) or not hidden_fields(self._factory).isdisjoint(names)

    def show(self, name: str, value: object, as_text: Callable[[object], str] = short_repr) -> str:
        """The value of an init param, as it may be printed."""
        tells_nothing = value is None or value is REQUIRED or isinstance(value, bool)
        return HIDDEN if self.is_secret(name) and not tells_nothing else as_text(value)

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
            each.name
            if each.default is REQUIRED
            else f"{each.name}={self.show(each.name, each.default)}"
            for each in self.named
        )
        return f"({', '.join(shown)})" if self.named else "none"


def without_type_arguments(factory: Callable[..., object]) -> Callable[..., object]:
    """``Box`` for ``Box[int]``, whose own signature would accept anything."""
    origin = get_origin(factory)
    return origin if isinstance(origin, type) else factory


def callee_of(factory: Callable[..., object]) -> Callable[..., object]:
    """The class or function that a factory stands for, which may be a partial or a ``Box[int]``."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    return without_type_arguments(factory)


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
    has_own_init = getattr(model, "__pydantic_custom_init__", False)
    own = _of_signature(model.__init__.__get__(model)) if has_own_init else Parameters((), None)
    if has_own_init and own.others is None:
        return own
    shown = _of_signature(model)
    if getattr(model, "__pydantic_root_model__", False):
        return shown

    fields = []
    for name, field in model.__pydantic_fields__.items():
        names = keywords_of(model, name)
        if getattr(field, "init", None) is False or own.by_name.keys() & names:
            continue
        default = field.default if field.default_factory is None else field.default_factory
        if field.is_required():
            # An __init__ of the model's own may fill the field, as pydantic-settings does.
            default = ... if has_own_init else REQUIRED
        kind = shown.by_name[name].kind if name in shown.by_name else Parameter.KEYWORD_ONLY
        fields.append(InitParam(names, default, field.annotation, kind))
    takes_others = _config_of(model).get("extra") == "allow"
    others = InitParam(("extra",), None, Parameter.empty) if takes_others else None
    return Parameters((*own.named, *fields), others)


def keywords_of(model: Any, name: str) -> tuple[str, ...]:
    """The keywords that set a field of a pydantic class."""
    field, config = model.__pydantic_fields__[name], _config_of(model)
    alias = field.validation_alias or field.alias
    if alias is None and (generator := config.get("alias_generator")):
        # pydantic 2.11 uses a generated alias of a dataclass, but does not keep it in the field.
        generate = (
            generator if callable(generator) else generator.validation_alias or generator.alias
        )
        alias = generate and generate(name)
    by_alias = alias is not None and config.get("validate_by_alias", True)
    choices = getattr(alias, "choices", [alias]) if by_alias else []
    keywords = [each if isinstance(each, str) else each.path[0] for each in choices]
    if not by_alias or config.get("validate_by_name") or config.get("populate_by_name"):
        keywords.append(name)
    return tuple(dict.fromkeys(keywords))


def _config_of(model: Any) -> Any:
    return getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
