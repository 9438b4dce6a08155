"""Checking init params by handing mypy the call that the registry will make."""

from collections.abc import Collection
from typing import NamedTuple

from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.nodes import (
    ARG_NAMED,
    ARG_STAR2,
    ArgKind,
    CallExpr,
    Context,
    Decorator,
    Expression,
    FuncDef,
    RefExpr,
    TempNode,
)
from mypy.subtypes import find_member
from mypy.types import (
    AnyType,
    CallableType,
    Instance,
    Overloaded,
    Type,
    TypedDictType,
    TypeOfAny,
    TypeType,
    get_proper_type,
)

from torchbay.mypy.source import inferred


class Argument(NamedTuple):
    name: str | None
    kind: ArgKind
    value: Expression


def init_params_of(checker: TypeChecker, call: CallExpr, own: Collection[str]) -> list[Argument]:
    """The keywords and splats of a ``register`` call, less those that it takes for itself."""
    arguments = []
    for argument in map(Argument, call.arg_names, call.arg_kinds, call.args):
        if argument.kind is ARG_NAMED:
            arguments.append(argument)
        elif argument.kind is ARG_STAR2:
            arguments += _spread(checker, argument)
    return [argument for argument in arguments if argument.name not in own]


def with_earlier_types(checker: TypeChecker, arguments: list[Argument]) -> list[Argument]:
    """For a call that stands earlier in the file, where a variable may have been narrowed."""

    def fixed(value: Expression) -> Expression:
        known = checker.lookup_type_or_none(value) if isinstance(value, RefExpr) else None
        return TempNode(known, context=value) if known else value

    return [each._replace(value=fixed(each.value)) for each in arguments]


def replay(
    checker: TypeChecker, factory: Type, arguments: list[Argument], wanted: Type, call: Context
) -> Type:
    """Check ``factory(**init_params)`` as if it stood at `call`, and return what it builds."""
    expressions = checker.expr_checker
    # mypy lets an abstract class through while it applies a class decorator.
    allowed, checker.allow_abstract_call = checker.allow_abstract_call, False
    expressions.type_context.append(wanted)  # Solves a generic class's parameters.
    try:
        product, _ = expressions.check_call(
            _as_called_by_name(checker, factory, arguments, call),
            [argument.value for argument in arguments],
            [argument.kind for argument in arguments],
            call,
            [argument.name for argument in arguments],
        )
    finally:
        expressions.type_context.pop()
        checker.allow_abstract_call = allowed
    return product


def with_names(checker: TypeChecker, factory: CallableType) -> CallableType:
    """Name the positional-only parameters, which a registry fills by name.

    Only for a factory of this module: mypy's cache drops those names, and the result must not
    depend on whether another module came from the cache.
    """
    factory = factory.with_unpacked_kwargs()
    definition = factory.definition
    definition = definition.func if isinstance(definition, Decorator) else definition
    count = len(_nameless(factory))
    if not count or not isinstance(definition, FuncDef):
        return factory
    owner = (
        definition.info.module_name if definition.info else definition.fullname.rpartition(".")[0]
    )
    if owner not in (checker.tree.fullname, ""):
        return factory
    written = [each.variable.name for each in definition.arguments if each.pos_only]
    if len(written) < count:
        return factory
    return factory.copy_modified(arg_names=[*written[-count:], *factory.arg_names[count:]])


def _spread(checker: TypeChecker, splat: Argument) -> list[Argument]:
    """A TypedDict as its keywords, since ``description`` may be among them."""
    mapping = inferred(checker, splat.value)
    if not isinstance(mapping, TypedDictType):
        return [splat]
    return [
        Argument(name, ARG_NAMED, TempNode(value, context=splat.value))
        for name, value in mapping.items.items()
    ]


def _as_called_by_name(
    checker: TypeChecker, factory: Type, arguments: list[Argument], call: Context
) -> Type:
    factory = get_proper_type(factory)
    if isinstance(factory, TypeType):
        factory = get_proper_type(checker.expr_checker.analyze_type_type_callee(factory.item, call))
    if isinstance(factory, Instance):
        method = get_proper_type(find_member("__call__", factory, factory))
        factory = method if isinstance(method, CallableType) and _nameless(method) else factory
    if isinstance(factory, Overloaded):
        return Overloaded([_with_any_keyword(with_names(checker, each)) for each in factory.items])
    if not isinstance(factory, CallableType):
        return factory
    factory = with_names(checker, factory)
    is_countable = factory.name and not factory.is_kw_arg and all(each.name for each in arguments)
    if is_countable and _nameless(factory):
        factory = _match_by_count(checker, factory, arguments, call)
    return _with_any_keyword(factory)


def _nameless(factory: CallableType) -> list[ArgKind]:
    pairs = zip(factory.arg_kinds, factory.arg_names, strict=True)
    return [kind for kind, name in pairs if name is None and kind.is_positional()]


def _match_by_count(
    checker: TypeChecker, factory: CallableType, arguments: list[Argument], call: Context
) -> CallableType:
    """The keywords that name nothing else must be as many as the nameless parameters."""
    slots = _nameless(factory)
    spare = [each.name for each in arguments if each.name not in factory.arg_names]
    if len(spare) == len(slots) == 1:
        return factory.copy_modified(arg_names=[*spare, *factory.arg_names[1:]])
    if len(spare) > len(slots):
        listed = ", ".join(f'"{name}"' for name in spare)
        problem = f"Unexpected keyword argument among {listed}"
    elif len(spare) < sum(kind.is_required() for kind in slots):
        problem = "Missing init param"
    else:
        return factory
    checker.fail(
        f'{problem} for "{factory.name}", which has {len(slots)} positional-only parameter(s)',
        call,
        code=errorcodes.CALL_ARG,
    )
    return factory


def _with_any_keyword(factory: CallableType) -> CallableType:
    """Let any keyword stand for the parameters whose names are not known."""
    if not _nameless(factory):
        return factory
    parameters = zip(factory.arg_types, factory.arg_kinds, factory.arg_names, strict=True)
    named = [(typ, kind, name) for typ, kind, name in parameters if name and not kind.is_star()]
    types, kinds, names = zip(
        *named, (AnyType(TypeOfAny.special_form), ARG_STAR2, None), strict=True
    )
    return factory.copy_modified(arg_types=types, arg_kinds=list(kinds), arg_names=names)
