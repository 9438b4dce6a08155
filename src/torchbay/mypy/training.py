"""Checking the options of a run that its annotations have to leave wide."""

from collections.abc import Iterator

from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.maptype import map_instance_to_supertype
from mypy.meet import is_overlapping_types
from mypy.messages import format_type_distinctly
from mypy.nodes import Expression
from mypy.plugin import FunctionContext, MethodContext
from mypy.subtypes import is_subtype
from mypy.types import (
    CallableType,
    Instance,
    LiteralType,
    NoneType,
    Type,
    TypedDictType,
    get_proper_type,
    has_type_vars,
)

from torchbay.core.messages import did_you_mean
from torchbay.mypy.registration import instances_in
from torchbay.mypy.source import checker_of, inferred, union_items

#: The engine's own list cannot be imported without torch. A test keeps the two the same.
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
SHORT_PRECISIONS = ("32", "bf16", "16")
PASSES = ("fit", "evaluate", "predict")


def check_precision(ctx: FunctionContext) -> None:
    """A literal must be a precision. A plain ``str``, as from a config, is left to run time."""
    for name, values, types in zip(ctx.callee_arg_names, ctx.args, ctx.arg_types, strict=True):
        for literal in _literals(types[0]) if name == "precision" and types else ():
            if str(literal) not in (*PRECISIONS, *SHORT_PRECISIONS):
                ctx.api.fail(
                    f"{literal!r} is not a precision.{did_you_mean(str(literal), PRECISIONS)} "
                    f"Use one of: {', '.join(PRECISIONS)}",
                    values[0],
                    code=errorcodes.ARG_TYPE,
                )


def check_batches(ctx: MethodContext) -> None:
    """Each function of a batch must be able to take what its loader yields."""
    checker = checker_of(ctx.api)
    given = {
        name: values[0]
        for name, values, kinds in zip(ctx.callee_arg_names, ctx.args, ctx.arg_kinds, strict=True)
        if name and kinds and not kinds[0].is_star()
    }
    val_step = given.get("val_step")
    has_val_step = val_step is not None and not isinstance(inferred(checker, val_step), NoneType)
    for loader in ("loader", "train_loader", "val_loader"):
        step = "val_step" if loader == "val_loader" and has_val_step else "step"
        for function, position in ((step, 1), ("batch_weight", 0)):
            if loader not in given or function not in given:
                continue
            taken = _parameter(checker, given[function], position)
            batch = _unfit_batch(checker, given[loader], taken) if taken else None
            if taken and batch:
                takes, yields = format_type_distinctly(taken, batch, options=checker.options)
                checker.fail(
                    f'"{function}" takes a batch of type {takes}, but "{loader}" yields {yields}',
                    given[function],
                    code=errorcodes.ARG_TYPE,
                )


def _literals(typ: Type) -> Iterator[object]:
    for each in union_items(typ):
        literal = each.last_known_value if isinstance(each, Instance) else each
        if isinstance(literal, LiteralType) and not literal.is_enum_literal():
            yield literal.value


def _parameter(checker: TypeChecker, function: Expression, position: int) -> Type | None:
    typ = inferred(checker, function)
    parameter = typ.argument_by_position(position) if isinstance(typ, CallableType) else None
    return parameter.typ if parameter and not has_type_vars(parameter.typ) else None


def _unfit_batch(checker: TypeChecker, loader: Expression, taken: Type) -> Type | None:
    """The loader's batch type, if no value of it can be what the function takes.

    A type that is merely wider passes: mypy infers ``object`` for a list of mixed batches.
    """
    iterable = checker.named_generic_type("typing.Iterable", [taken])
    typ = inferred(checker, loader)
    source = typ.ret_type if isinstance(typ, CallableType) else typ  # A function of the Worker.
    for each in instances_in(source):
        # A mapping holds named loaders.
        if not each.type.has_base("typing.Iterable") or each.type.has_base("typing.Mapping"):
            continue
        batch = map_instance_to_supertype(each, iterable.type).args[0]
        if not (is_subtype(batch, taken) or _may_be_the_same(batch, taken)):
            return batch
    return None


def _may_be_the_same(left: Type, right: Type) -> bool:
    pair = get_proper_type(left), get_proper_type(right)
    # mypy infers a plain dict for a literal that is meant as a TypedDict.
    if any(isinstance(each, TypedDictType) for each in pair) and any(
        isinstance(each, Instance) and each.type.has_base("typing.Mapping") for each in pair
    ):
        return True
    is_protocol = any(isinstance(each, Instance) and each.type.is_protocol for each in pair)
    return is_protocol or is_overlapping_types(left, right)
