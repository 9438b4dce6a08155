"""What else the module that is being checked says: its assignments, calls and decorators."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from mypy.checker import TypeChecker
from mypy.nodes import (
    AssignmentStmt,
    CallExpr,
    ClassDef,
    Decorator,
    Expression,
    MemberExpr,
    MypyFile,
    NameExpr,
    RefExpr,
    Statement,
    StrExpr,
    Var,
)
from mypy.plugin import CheckerPluginInterface
from mypy.server.subexpr import get_subexpressions
from mypy.types import ProperType, Type, flatten_nested_unions, get_proper_type, get_proper_types

# mypy is compiled, so its visitors cannot be subclassed. These attributes hold inner statements.
_PARTS = (
    "body",
    "bodies",
    "defs",
    "else_body",
    "finally_body",
    "func",
    "handlers",
    "impl",
    "items",
)
_CHANGES = ("register", "add", "add_lazy", "remove")


class Source:
    """An index of one module. It holds syntax only, because the daemon replaces definitions."""

    _latest: Source | None = None

    def __init__(self, tree: MypyFile) -> None:
        self.statements = tree.defs
        #: Calls that may change a registry, under the name that they give, or else under ``None``.
        self.changes: dict[str | None, list[CallExpr]] = collections.defaultdict(list)
        self.decorated: dict[Expression, ClassDef | Decorator] = {}
        self._assignments: dict[str, list[tuple[NameExpr, Expression]]] = collections.defaultdict(
            list
        )
        for statement in _walk(tree.defs):
            if isinstance(statement, ClassDef | Decorator):
                self.decorated.update(dict.fromkeys(statement.decorators, statement))
            elif isinstance(statement, AssignmentStmt):
                for target in statement.lvalues:
                    if isinstance(target, NameExpr):
                        self._assignments[target.name].append((target, statement.rvalue))
        for call in dict.fromkeys(get_subexpressions(tree)):
            if isinstance(call, CallExpr) and method_name(call) in _CHANGES:
                self.changes[literal_text(argument(call, 0, "name"))].append(call)

    @classmethod
    def of(cls, checker: TypeChecker) -> Source:
        if cls._latest is None or cls._latest.statements is not checker.tree.defs:
            cls._latest = Source(checker.tree)
        return cls._latest

    def assignments_to(self, variable: Var) -> list[tuple[NameExpr, Expression]]:
        """Each target and value by which this module assigns to a variable."""
        pairs = self._assignments.get(variable.name, ())
        return [(target, value) for target, value in pairs if target.node is variable]

    def only_value_of(self, expression: Expression) -> Expression | None:
        """What a variable holds, if this module defines it and never assigns it again."""
        variable = variable_of(expression)
        own = self.assignments_to(variable) if variable else []
        return own[0][1] if len(own) == 1 and own[0][0].is_new_def else None


def checker_of(api: CheckerPluginInterface) -> TypeChecker:
    # The published interface can neither check a call nor explain a Protocol mismatch.
    assert isinstance(api, TypeChecker)
    return api


def inferred(checker: TypeChecker, value: Expression) -> ProperType:
    """An expression's own type. As an argument it was widened to fit the parameter."""
    with checker.msg.filter_errors():
        return get_proper_type(checker.get_expression_type(value))


def union_items(typ: Type) -> list[ProperType]:
    return get_proper_types(flatten_nested_unions([typ]))


def argument(call: CallExpr, position: int, *keywords: str) -> Expression | None:
    """The argument that a call gives at a position or by one of the keywords."""
    for value, name in zip(call.args, call.arg_names, strict=True):
        if name in keywords:
            return value
    kinds = call.arg_kinds[: position + 1]
    is_given = len(kinds) > position and all(kind.is_positional() for kind in kinds)
    return call.args[position] if is_given else None


def method_name(call: CallExpr) -> str | None:
    return call.callee.name if isinstance(call.callee, MemberExpr) else None


def receiver_of(call: CallExpr) -> Expression | None:
    return call.callee.expr if isinstance(call.callee, MemberExpr) else None


def variable_of(expression: Expression | None) -> Var | None:
    node = expression.node if isinstance(expression, RefExpr) else None
    return node if isinstance(node, Var) else None


def literal_text(expression: Expression | None) -> str | None:
    """The value of a string literal, or of a ``Final`` name for one."""
    if isinstance(expression, StrExpr):
        return expression.value
    value = variable.final_value if (variable := variable_of(expression)) else None
    return value if isinstance(value, str) else None


def _walk(nodes: Iterable[object]) -> Iterator[Statement]:
    for node in nodes:
        if isinstance(node, Statement):
            yield node
            for name in _PARTS:
                part = getattr(node, name, None)
                yield from _walk(part if isinstance(part, list) else [part])
