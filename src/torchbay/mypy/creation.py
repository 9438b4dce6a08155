"""Checking ``create("name", ...)`` and ``get("name")`` against what was registered as that name.

The registration must be in the calling module, or in the module that defines the registry. The
second kind is kept as a hidden symbol of that module. That makes it part of the module's cached
interface, so that mypy checks the callers again when it changes.
"""

import attrs
from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.nodes import (
    ARG_NAMED,
    ARG_NAMED_OPT,
    ARG_POS,
    ARG_STAR2,
    GDEF,
    CallExpr,
    ClassDef,
    Expression,
    NameExpr,
    RefExpr,
    SymbolTableNode,
    TypeInfo,
    Var,
)
from mypy.plugin import MethodContext, MethodSigContext
from mypy.types import (
    AnyType,
    CallableType,
    FunctionLike,
    Overloaded,
    Type,
    TypeOfAny,
    get_proper_type,
)

from torchbay.mypy import names
from torchbay.mypy.dependencies import depend_on, depend_on_name
from torchbay.mypy.init_params import with_names
from torchbay.mypy.registration import RegisterMethod
from torchbay.mypy.source import (
    Source,
    argument,
    checker_of,
    literal_text,
    method_name,
    receiver_of,
    variable_of,
)


@attrs.frozen
class _Registered:
    """A registration, as far as its source shows it."""

    factory: Type
    positional: list[Expression]
    keywords: dict[str, Expression]


def signature_of_create(ctx: MethodSigContext) -> FunctionLike:
    signature = _signature_for(checker_of(ctx.api), ctx.context)
    if signature is None:
        return ctx.default_signature
    product = ctx.default_signature.ret_type
    return _joined([each.copy_modified(ret_type=product) for each in signature.items])


def check_get(ctx: MethodContext) -> None:
    if signature := _signature_for(checker_of(ctx.api), ctx.context):
        item = signature.items[0]
        kinds = zip(item.arg_names, item.arg_kinds, strict=True)
        if missing := ", ".join(f'"{name}"' for name, kind in kinds if kind is ARG_NAMED):
            ctx.api.fail(
                f'"get" cannot build "{item.name}", which needs {missing}; use "create"',
                ctx.context,
                code=errorcodes.CALL_ARG,
            )


def publish(checker: TypeChecker, call: CallExpr) -> None:
    """Let other modules see a top-level registration, if this module defines its registry."""
    registry, name = variable_of(receiver_of(call)), literal_text(argument(call, 0, "name"))
    if registry is None or name is None or checker.scope.stack != [checker.tree]:
        return
    symbols, key = checker.tree.names, _hidden_name(registry, name)
    if registry.fullname != f"{checker.tree.fullname}.{registry.name}":
        return
    if signature := _signature_here(checker, registry, name):
        hidden = Var(key, signature)
        hidden._fullname = f"{checker.tree.fullname}.{key}"  # noqa: SLF001, RUF100 - no setter
        symbols[key] = SymbolTableNode(
            GDEF, hidden, module_public=False, module_hidden=True, plugin_generated=True
        )


def _signature_for(checker: TypeChecker, call: object) -> FunctionLike | None:
    """The signature that ``create`` has for the name which this call gives."""
    if not isinstance(call, CallExpr):
        return None
    registry = variable_of(receiver_of(call))
    name = literal_text(argument(call, 0, *(["name"] if method_name(call) == "get" else [])))
    if registry is None or name is None:
        return None
    module = checker.modules.get(registry.fullname.rpartition(".")[0])
    if module is None or module is checker.tree or _changes(checker, registry, name):
        return _signature_here(checker, registry, name)
    key = _hidden_name(registry, name)
    depend_on_name(checker, module.fullname, key)
    signature = get_proper_type(module.names[key].type) if key in module.names else None
    if not isinstance(signature, FunctionLike):
        return None
    depend_on(checker, signature)
    return signature


def _hidden_name(registry: Var, name: str) -> str:
    # In hex, because mypy would take a dot in the name for an attribute.
    return f"_torchbay_{registry.name}_{name.encode(errors='replace').hex()}"


def _changes(checker: TypeChecker, registry: Var, name: str) -> list[CallExpr]:
    """This module's calls that give the name a meaning, or may replace the one that it has."""
    changes = Source.of(checker).changes
    unnamed = [
        call
        for call in changes.get(None, ())
        if method_name(call) == "remove" or "override" in call.arg_names
    ]
    calls = [*changes.get(name, ()), *unnamed]
    return [call for call in calls if variable_of(receiver_of(call)) is registry]


def _signature_here(checker: TypeChecker, registry: Var, name: str) -> FunctionLike | None:
    changes = _changes(checker, registry, name)
    if len(changes) != 1 or len(Source.of(checker).assignments_to(registry)) > 1:
        return None  # Which one is in force is known only at run time.
    (call,) = changes
    if literal_text(argument(call, 0, "name")) != name:
        return None
    registered = _read(checker, registry, call)
    factory = get_proper_type(registered.factory) if registered else None
    if registered is None or not isinstance(factory, FunctionLike):
        return None
    depend_on(checker, factory)
    depend_on(checker, factory.items[0].ret_type)
    usable = [each for each in factory.items if registered.keywords.keys() <= {*each.arg_names}]
    usable += [each for each in factory.items if each.is_kw_arg and each not in usable]
    return _joined([_as_create(checker, each, registered) for each in usable or factory.items])


def _read(checker: TypeChecker, registry: Var, call: CallExpr) -> _Registered | None:
    if method_name(call) == "add":
        spec = argument(call, 1, "spec")
        if not isinstance(spec, CallExpr) or not _is_spec_of(spec):
            return None
        factory = _type_of_definition(checker, argument(spec, 0))
        positional = [each for index in range(1, len(spec.args)) if (each := argument(spec, index))]
        return _Registered(factory, positional, _keywords(spec)) if factory else None

    method = RegisterMethod.of_registry(registry.type) if method_name(call) == "register" else None
    if method is None:
        return None
    if call in Source.of(checker).decorated:
        factory = _type_of_decorated(checker, call)
    else:
        given = argument(call, 1, *method.own_keywords & {"factory", "accelerator"})
        factory = _type_of_definition(checker, given)
    keywords = {
        key: each for key, each in _keywords(call).items() if key not in method.own_keywords
    }
    return _Registered(factory, [], keywords) if factory else None


def _is_spec_of(call: CallExpr) -> bool:
    receiver = receiver_of(call)
    is_spec = isinstance(receiver, RefExpr) and receiver.fullname == names.SPEC
    return is_spec and method_name(call) == "of"


def _keywords(call: CallExpr) -> dict[str, Expression]:
    return {name: each for name, each in zip(call.arg_names, call.args, strict=True) if name}


def _type_of_definition(checker: TypeChecker, factory: Expression | None) -> Type | None:
    """The type of a named class or function. A variable may hold one that takes more."""
    if not isinstance(factory, RefExpr) or factory.node is None or isinstance(factory.node, Var):
        return None
    depend_on_name(checker, *factory.fullname.rpartition(".")[::2])
    with checker.msg.filter_errors():
        return checker.expr_checker.analyze_ref_expr(factory)


def _type_of_decorated(checker: TypeChecker, call: CallExpr) -> Type | None:
    node = Source.of(checker).decorated[call]
    if isinstance(node, ClassDef):
        return _type_of_definition(checker, _reference_to(node.info))
    # Any other decorator underneath may have changed the function's parameters.
    below = node.decorators[node.decorators.index(call) :]
    if all(isinstance(each, CallExpr) and method_name(each) == "register" for each in below):
        return checker.function_type(node.func)
    return None


def _reference_to(cls: TypeInfo) -> NameExpr:
    reference = NameExpr(cls.name)
    reference.node, reference.fullname = cls, cls.fullname
    return reference


def _as_create(
    checker: TypeChecker, factory: CallableType, registered: _Registered
) -> CallableType:
    """The factory's parameters as keywords after the name, all optional but the REQUIRED ones."""
    factory = with_names(checker, factory)
    given = dict(zip(factory.arg_names, registered.positional, strict=False))
    required = [
        name
        for name, value in (*given.items(), *registered.keywords.items())
        if name and isinstance(value, RefExpr) and value.fullname == names.REQUIRED
    ]
    anything = AnyType(TypeOfAny.special_form)
    others = kwargs.typ if (kwargs := factory.kw_arg()) else None
    types: dict[str, Type] = {}
    for typ, kind, name in zip(
        factory.arg_types, factory.arg_kinds, factory.arg_names, strict=True
    ):
        if kind.is_positional() and name is None:
            others = anything  # It is filled by name, and mypy has forgotten the name.
        elif name and not kind.is_star():
            types[name] = typ
    types |= {name: others or anything for name in required if name not in types}
    kinds = [ARG_NAMED if name in required else ARG_NAMED_OPT for name in types]
    return CallableType(
        [checker.named_type("builtins.str"), *types.values(), *([others] if others else [])],
        [ARG_POS, *kinds, *([ARG_STAR2] if others else [])],
        [None, *types, *([None] if others else [])],
        anything,
        checker.named_type("builtins.function"),
        name=factory.name,
        variables=factory.variables,
    )


def _joined(items: list[CallableType]) -> FunctionLike:
    return items[0] if len(items) == 1 else Overloaded(items)
