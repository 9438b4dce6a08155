"""Checking the optional hooks of a backend or a strategy: their types, and their spelling."""

import attrs
from mypy.checker import TypeChecker
from mypy.errorcodes import ErrorCode
from mypy.nodes import (
    CallExpr,
    Context,
    Decorator,
    FuncDef,
    OverloadedFuncDef,
    RefExpr,
    TypeInfo,
    Var,
)
from mypy.plugin import ClassDefContext
from mypy.subtypes import IS_CLASS_OR_STATIC, find_member, get_member_flags
from mypy.typeops import make_simplified_union
from mypy.types import (
    CallableType,
    FunctionLike,
    Instance,
    LiteralType,
    NoneType,
    PartialType,
    Type,
    get_proper_type,
)

from torchbay.core.messages import near_miss
from torchbay.mypy import names
from torchbay.mypy.dependencies import depend_on, depend_on_members
from torchbay.mypy.source import union_items

HOOK = ErrorCode("torchbay-hook", "Check the optional hooks of a backend or a strategy", "torchbay")
HOOK_NAME = ErrorCode("torchbay-hook-name", "Check for misspelt optional hooks", "torchbay")


def record(ctx: ClassDefContext) -> None:
    """Note ``@optional_for(Interface)`` in the class's metadata, which outlives the cache."""
    interface = ctx.reason.args[0] if isinstance(ctx.reason, CallExpr) and ctx.reason.args else None
    if isinstance(interface, RefExpr):
        ctx.cls.info.metadata["torchbay"] = {"optional_for": interface.fullname}


def capabilities_of(checker: TypeChecker, interfaces: list[TypeInfo]) -> list[Instance]:
    """The optional Protocols that are declared beside these interfaces."""
    return [
        Instance(symbol.node, [])
        for interface in interfaces
        if interface.module_name.startswith("torchbay.")
        for _, symbol in sorted(checker.modules[interface.module_name].names.items())
        if isinstance(symbol.node, TypeInfo)
        and symbol.node.metadata.get("torchbay", {}).get("optional_for") == interface.fullname
    ]


@attrs.frozen
class Implementation:
    """A class that is being registered."""

    checker: TypeChecker
    instance: Instance
    #: The registration, which takes the blame for a member that is written in another file.
    call: Context

    def check(self, capabilities: list[Instance]) -> None:
        for capability in capabilities:
            depend_on_members(self.instance.type, capability.type)
            self._check_capability(capability)
        if hooks := [hook for each in capabilities for hook in each.type.protocol_members]:
            self._check_spelling(hooks)

    def check_is_not_text(self, method: str, protocol: Instance, code: ErrorCode) -> None:
        """A ``str`` passes for a collection of names or devices, but would be read by letters."""
        actual, expected = (
            _result(self.member(method)),
            _result(find_member(method, protocol, protocol)),
        )
        if (
            actual
            and expected
            and actual.type.has_base("builtins.str")
            and expected.type.fullname in ("typing.Collection", "typing.Sequence")
        ):
            self.checker.fail(
                f'"{method}" of "{self.instance.type.name}" returns a "str", which would be read '
                "letter by letter; return a list",
                self.place_of(method),
                code=code,
            )

    def member(self, name: str) -> Type | None:
        """A member's type on an instance. A hook that is set to ``None`` counts as absent."""
        member = find_member(name, self.instance, self.instance)
        if member is None:
            return None
        items = union_items(member)
        others = [item for item in items if not isinstance(item, NoneType | PartialType)]
        for item in others:
            depend_on(self.checker, item)
        return make_simplified_union(others) if others else None

    def place_of(self, name: str) -> Context:
        owner = self.instance.type.get_containing_type_info(name)
        if owner is None or owner.module_name != self.checker.tree.fullname:
            return self.call
        node = owner.names[name].node
        return node.func if isinstance(node, Decorator) else node or self.call

    def _check_capability(self, capability: Instance) -> None:
        cls, hooks = self.instance.type, capability.type.protocol_members
        present = [hook for hook in hooks if cls.get(hook) and self.member(hook) is not None]
        for hook in present:
            self._check_hook(hook, capability)
        for hook in hooks:
            if present and self.member(hook) is None:
                self.checker.fail(
                    f'"{cls.name}" has the hook "{present[0]}" but not "{hook}": '
                    f'"{capability.type.name}" needs both',
                    self.place_of(present[0]),
                    code=HOOK,
                )

    def _check_hook(self, hook: str, capability: Instance) -> None:
        actual, expected = self.member(hook), find_member(hook, capability, capability)
        assert actual is not None
        assert expected is not None
        if capability.type.fullname == names.SUPPORTS_SETUP:
            expected = _taking_trainer(self.checker, expected)
        subject, place = f'Hook "{hook}" of "{self.instance.type.name}"', self.place_of(hook)
        self.checker.check_subtype(
            actual,
            expected,
            place,
            f'{subject} is incompatible with "{capability.type.name}"',
            "got",
            "expected",
            code=HOOK,
        )
        self.check_is_not_text(hook, capability, HOOK)
        is_method = self.instance.type.get_method(hook) is not None
        flags = get_member_flags(hook, capability) - get_member_flags(hook, self.instance)
        if is_method and IS_CLASS_OR_STATIC in flags:
            self.checker.fail(f"{subject} must be a class method", place, code=HOOK)

    def _check_spelling(self, hooks: list[str]) -> None:
        cls = self.instance.type
        if cls.fallback_to_any:
            return  # A base class that mypy cannot see may have any hook.
        absent = [hook for hook in hooks if not cls.get(hook)]
        for name in sorted({name for base in cls.mro for name in base.names} - set(hooks)):
            meant = None if name.startswith("_") else near_miss(name, absent)
            if meant and self._is_callable_on_class(name):
                self.checker.fail(
                    f'"{name}" of "{cls.name}" is not a hook and will never be called; '
                    f'did you mean "{meant}"?',
                    self.place_of(name),
                    code=HOOK_NAME,
                )

    def _is_callable_on_class(self, name: str) -> bool:
        """Whether ``callable(getattr(cls, name))`` holds, which is what the run-time check asks."""
        node = self.instance.type[name].node
        if isinstance(node, Decorator):
            return not node.var.is_property
        if isinstance(node, FuncDef | OverloadedFuncDef):
            return not node.is_property
        if isinstance(node, Var) and not (node.is_initialized_in_class and node.has_explicit_value):
            return False
        return isinstance(node, TypeInfo) or isinstance(
            get_proper_type(self.instance.type[name].type), FunctionLike
        )


def _taking_trainer(checker: TypeChecker, hook: Type) -> Type:
    """The Protocol of ``setup(trainer)`` cannot name the Trainer, which imports it."""
    module, _, name = names.TRAINER.rpartition(".")
    trainer, method = checker.modules[module].names[name].node, get_proper_type(hook)
    assert isinstance(trainer, TypeInfo)
    assert isinstance(method, CallableType)
    return method.copy_modified(arg_types=[Instance(trainer, [])])


def _result(method: Type | None) -> Instance | None:
    """The class that a method returns."""
    proper = get_proper_type(method)
    result = get_proper_type(proper.ret_type) if isinstance(proper, CallableType) else None
    result = result.fallback if isinstance(result, LiteralType) else result
    return result if isinstance(result, Instance) else None
