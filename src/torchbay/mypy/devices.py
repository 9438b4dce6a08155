"""Checking that an accelerator's two device methods fit together."""

from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.messages import format_type
from mypy.nodes import ARG_POS, Context, TempNode, TypeInfo
from mypy.subtypes import find_member, is_subtype
from mypy.types import CallableType, Instance, Type, get_proper_type

from torchbay.mypy.capabilities import Implementation

DEVICES = ErrorCode("torchbay-devices", "Check that the two device methods' types fit", "torchbay")


def check_devices(backend: Implementation, accelerator: TypeInfo) -> None:
    checker, protocol = backend.checker, Instance(accelerator, [])
    if not is_subtype(backend.instance, protocol):
        return  # That has its own error.
    declared = get_proper_type(find_member("parse_devices", protocol, protocol))
    assert isinstance(declared, CallableType)
    parsed = _result_of(checker, backend.member("parse_devices"), declared.arg_types[0])
    method = backend.member("get_parallel_devices")
    if parsed is not None and _result_of(checker, method, parsed) is None:
        checker.fail(
            f'"get_parallel_devices" of "{backend.instance.type.name}" does not accept '
            f'{format_type(parsed, checker.options)}, which "parse_devices" returns',
            backend.place_of("get_parallel_devices"),
            code=DEVICES,
        )
    backend.check_is_not_text("get_parallel_devices", protocol, DEVICES)


def _result_of(checker: TypeChecker, method: Type | None, argument: Type) -> Type | None:
    """What a method returns for this argument; ``None`` if it refuses it."""
    if method is None:
        return None
    expressions = checker.expr_checker
    expressions.type_context.append(None)  # What surrounds the registration has no say.
    try:
        with checker.msg.filter_errors() as watcher:
            result, _ = expressions.check_call(method, [TempNode(argument)], [ARG_POS], Context())
    finally:
        expressions.type_context.pop()
    return None if watcher.has_new_errors() else result
