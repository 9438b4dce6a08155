"""Reading each form of registration out of the call that mypy is checking."""

from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.nodes import (
    ARG_NAMED,
    ARG_NAMED_OPT,
    ARG_POS,
    ARG_STAR,
    ARG_STAR2,
    ArgKind,
    CallExpr,
    ClassDef,
    Decorator,
    Expression,
)
from mypy.plugin import FunctionContext, FunctionSigContext, MethodContext, MethodSigContext
from mypy.subtypes import find_member, is_subtype
from mypy.types import (
    CallableType,
    FunctionLike,
    Instance,
    NoneType,
    Overloaded,
    TypedDictType,
    get_proper_type,
)

from torchbay.mypy import names
from torchbay.mypy.creation import publish
from torchbay.mypy.init_params import init_params_of, with_earlier_types
from torchbay.mypy.registration import RegisterMethod, Registration, instances_in
from torchbay.mypy.source import Source, checker_of, inferred, method_name, receiver_of, variable_of

_FACTORY_PARAMETERS = ("factory", "accelerator")


def check_direct(ctx: FunctionContext | MethodContext) -> None:
    """``registry.register("name", Factory, a=1)``, and the same with ``accelerator=Factory``."""
    call, checker = ctx.context, checker_of(ctx.api)
    if not isinstance(call, CallExpr):
        return
    for name, kinds, types in zip(ctx.callee_arg_names, ctx.arg_kinds, ctx.arg_types, strict=True):
        is_given = name in _FACTORY_PARAMETERS and kinds and not kinds[0].is_star()
        if is_given and not isinstance(get_proper_type(types[0]), NoneType):
            for method in _methods_called(checker, call):
                init_params = init_params_of(checker, call, method.own_keywords)
                Registration(checker, method, call, call).check_factory(types[0], init_params)
                publish(checker, call)


def check_decorator(ctx: MethodContext) -> None:
    """``@registry.register("name", a=1)``, also when the decorator was kept in a variable."""
    checker = checker_of(ctx.api)
    if not ctx.args[0]:
        return
    factory, used = ctx.arg_types[0][0], _maker_of_decorator(ctx)
    call = Source.of(checker).only_value_of(used) if used and variable_of(used) else used
    methods = _methods_called(checker, call) if isinstance(call, CallExpr) else []
    if isinstance(call, CallExpr) and methods:
        for method in methods:
            init_params = init_params_of(checker, call, method.own_keywords)
            if call is not used:
                init_params = with_earlier_types(checker, init_params)
            registration = Registration(checker, method, used or call, ctx.context)
            registration.check_factory(factory, init_params)
        publish(checker, call)
    elif known := RegisterMethod.of_registrar(ctx.type):
        # It was made by a helper or in another module, so its keywords are out of sight.
        Registration(checker, known, used or ctx.context, ctx.context).check_factory(factory, None)


def check_add(ctx: MethodContext) -> None:
    """``registry.add("name", Spec.of(Factory))``, where annotations check all but the hooks."""
    call, checker = ctx.context, checker_of(ctx.api)
    specs = dict(zip(ctx.callee_arg_names, ctx.args, strict=True)).get("spec")
    if not specs or not isinstance(call, CallExpr):
        return
    spec = inferred(checker, specs[0])
    if isinstance(spec, Instance) and spec.type.fullname == names.SPEC:
        for method in filter(None, map(RegisterMethod.of_registry, instances_in(ctx.type))):
            registration = Registration(checker, method, call, call)
            registration.check_hooks(spec.args[0])
            if not is_subtype(spec.args[0], method.interface):
                registration.name_missing_members(spec.args[0], specs[0], errorcodes.ARG_TYPE)
        publish(checker, call)


def check_spec(ctx: MethodContext) -> None:
    """``Spec.of(Factory)``. To mypy an abstract class is a callable like any other."""
    factory = get_proper_type(ctx.arg_types[0][0]) if ctx.arg_types[0] else None
    if not isinstance(factory, FunctionLike) or not factory.is_type_obj():
        return
    cls = factory.type_object()
    # A variable of type `type[Base]` stands for some concrete subclass.
    if variable_of(ctx.args[0][0]) or factory.items[0].from_type_type or cls.fallback_to_any:
        return
    if cls.is_protocol:
        message = f'Cannot instantiate protocol class "{cls.name}"'
        ctx.api.fail(message, ctx.context, code=errorcodes.ABSTRACT)
    elif cls.is_abstract:
        abstract = {name: False for name, _ in cls.abstract_attributes}
        ctx.api.msg.cannot_instantiate_abstract_class(cls.name, abstract, ctx.context)


def signature_of_register(ctx: FunctionSigContext | MethodSigContext) -> FunctionLike:
    """One form of ``register``, as the plugin needs it. mypy asks for each overload in turn."""
    if isinstance(ctx, MethodSigContext):
        receiver = next(iter(instances_in(ctx.type)), None)
        method = find_member("register", receiver, receiver) if receiver else None
    else:
        variable = variable_of(ctx.context.callee) if isinstance(ctx.context, CallExpr) else None
        method = variable.type if variable else None
    forms = get_proper_type(method)
    if isinstance(forms, Overloaded) and RegisterMethod.of_type(forms):
        return _for_unpacked_dicts(ctx, _unchecked(ctx.default_signature, forms.items))
    if isinstance(ctx, MethodSigContext):
        return _for_unpacked_dicts(ctx, ctx.default_signature)
    return ctx.default_signature


def _unchecked(form: CallableType, forms: list[CallableType]) -> CallableType:
    """For a form that checks init params by its annotations, the one that takes any.

    The plugin's own check knows more: it would otherwise come second to a vaguer error, and to a
    false one for a positional-only parameter or an overloaded factory.
    """
    if form.param_spec():
        for each in forms:
            if ("description", ARG_NAMED) in zip(each.arg_names, each.arg_kinds, strict=True):
                kinds: list[ArgKind] = [
                    ARG_NAMED_OPT if kind is ARG_NAMED else kind for kind in each.arg_kinds
                ]
                return each.copy_modified(arg_kinds=kinds)
    elif RegisterMethod.of_registrar(form.ret_type):
        for each in forms:
            if each.is_kw_arg and RegisterMethod.of_registrar(each.ret_type):
                return form.copy_modified(ret_type=each.ret_type)
    return form


def _for_unpacked_dicts(
    ctx: FunctionSigContext | MethodSigContext, signature: CallableType
) -> CallableType:
    """Take ``**a_dict`` for init params.

    Left alone, mypy supposes that a dict also fills ``description`` and the factory. It then
    refuses a ``dict[str, int]``, and cannot tell the decorator form from the direct one.
    """
    call = ctx.context
    if not isinstance(call, CallExpr):
        return signature
    dicts = [
        value
        for value, kind in zip(call.args, call.arg_kinds, strict=True)
        if kind is ARG_STAR2 and not isinstance(inferred(checker_of(ctx.api), value), TypedDictType)
    ]
    # What is written out: a number of arguments by position, and some by name.
    count, named = call.arg_kinds.count(ARG_POS), set(filter(None, call.arg_names))
    if not dicts or ARG_STAR in call.arg_kinds or not (count or "name" in named):
        return signature

    types, kinds, keywords = [], [], []
    for index, kind in enumerate(signature.arg_kinds):
        is_given = signature.arg_names[index] in named or (kind.is_positional() and index < count)
        is_supposed = not kind.is_star() and not is_given
        if is_supposed and kind.is_optional():
            continue
        # No dict can fill a positional-only parameter, so an overload that needs one drops out.
        types.append(signature.arg_types[index])
        kinds.append(ARG_POS if is_supposed else kind)
        keywords.append(None if is_supposed else signature.arg_names[index])
    return signature.copy_modified(arg_types=types, arg_kinds=kinds, arg_names=keywords)


def _maker_of_decorator(ctx: MethodContext) -> Expression | None:
    """The expression that gave the decorator which is being applied."""
    context, target = ctx.context, ctx.args[0][0]
    if isinstance(context, CallExpr) and target in context.args:
        return context.callee
    # Older mypy gives the decorated node as the context. Its stand-in for the target lies at
    # the position of the decorator, which tells stacked ones apart.
    if isinstance(context, ClassDef | Decorator):
        position = (target.line, target.column)
        return next((d for d in context.decorators if (d.line, d.column) == position), None)
    return context if isinstance(context, Expression) else None


def _methods_called(checker: TypeChecker, call: CallExpr) -> list[RegisterMethod]:
    """The ``register`` that a call goes to: one for each registry that its receiver may be."""
    receiver = receiver_of(call) if method_name(call) == "register" else None
    if variable := variable_of(call.callee):
        found = [RegisterMethod.of_type(variable.type)]
    elif receiver:
        typ = checker.lookup_type_or_none(receiver) or inferred(checker, receiver)
        found = [RegisterMethod.of_registry(each) for each in instances_in(typ)]
    else:
        found = []
    return list(filter(None, found))
