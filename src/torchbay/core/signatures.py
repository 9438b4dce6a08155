"""Reading call signatures without evaluating their annotations."""

import inspect
import sys
from collections.abc import Callable
from inspect import Parameter, Signature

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
