"""Telling mypy what a registration depends on, so that an edit has it checked again.

mypy works that out from the expressions in a file, and the plugin looks at more than those.
"""

from mypy.checker import TypeChecker
from mypy.nodes import TempNode, TypeInfo
from mypy.server.deps import get_type_triggers
from mypy.server.trigger import make_trigger, make_wildcard_trigger
from mypy.types import Instance, Type, get_proper_type
from mypy.typestate import type_state


def depend_on(checker: TypeChecker, typ: Type) -> None:
    """Check the current code again when this type changes, or any member of one of its bases."""
    # Incremental mode follows the modules of every type that is stored.
    checker.store_type(TempNode(typ), typ)

    triggers = get_type_triggers(typ, use_logical_deps=False)
    if isinstance(instance := get_proper_type(typ), Instance):
        for base in instance.type.mro[:-1]:
            triggers += [
                make_wildcard_trigger(base.fullname),
                make_trigger(f"{base.fullname}.__init__"),
            ]
    for trigger in triggers:
        checker.tree.plugin_deps.setdefault(trigger, set()).add(checker.tscope.current_target())


def depend_on_name(checker: TypeChecker, module: str, name: str) -> None:
    """Check the current code again when this name of a module changes, appears or goes."""
    if module in checker.modules:
        checker.module_refs.add(module)
    trigger = make_trigger(f"{module}.{name}")
    checker.tree.plugin_deps.setdefault(trigger, set()).add(checker.tscope.current_target())


def depend_on_members(cls: TypeInfo, protocol: TypeInfo) -> None:
    """Count an edit to one of these members, in any base, as an edit to the class.

    The daemon reads ``plugin_deps`` only when the registering file changes, but it reads this
    after every update. So it also covers a base class that has been added since.
    """
    type_state.record_protocol_subtype_check(cls, protocol)
