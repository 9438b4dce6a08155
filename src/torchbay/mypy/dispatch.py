"""Which check goes with which call."""

from collections.abc import Callable

from mypy.nodes import SymbolNode, TypeInfo, Var
from mypy.plugin import (
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
)
from mypy.types import FunctionLike, Type

from torchbay.mypy import calls, capabilities, creation, names, training
from torchbay.mypy.guard import call_hook, signature_hook
from torchbay.mypy.registration import RegisterMethod


class TorchbayPlugin(Plugin):
    def get_class_decorator_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return capabilities.record if fullname == names.OPTIONAL_FOR else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        node = self._node(fullname)
        if self._may_hold_register(fullname):
            return call_hook(calls.check_direct)
        if fullname.startswith(names.INTEGRATIONS) or _owner(node, "__init__") in names.RUNNERS:
            return call_hook(training.check_precision)
        return None

    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], FunctionLike] | None:
        if self._may_hold_register(fullname):
            return signature_hook(calls.signature_of_register)
        return None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        # mypy's class decorator hooks never fire for `@registry.register(...)`, and they run
        # before types are known. A decorator is checked as a call, though, and that is hooked.
        if fullname in names.REGISTRAR_CALLS:
            return call_hook(calls.check_decorator)
        if fullname == f"{names.SPEC}.of":
            return call_hook(calls.check_spec)
        if self._registry_class(fullname, "register"):
            return call_hook(calls.check_direct)
        if self._registry_class(fullname, "add"):
            return call_hook(calls.check_add)
        if _owner(self._registry_class(fullname, "get"), "get") == names.REGISTRY:
            return call_hook(creation.check_get)
        receiver, _, method = fullname.rpartition(".")
        if method in training.PASSES and _owner(self._node(receiver), method) == names.TRAINER:
            return call_hook(training.check_batches)
        return None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        if self._registry_class(fullname, "register"):
            return signature_hook(calls.signature_of_register)
        if _owner(self._registry_class(fullname, "create"), "create") == names.REGISTRY:
            return signature_hook(creation.signature_of_create)
        return None

    def _may_hold_register(self, fullname: str) -> bool:
        # A local variable cannot be looked up, so its hook has to see what it holds.
        node = self._node(fullname)
        return "." not in fullname or bool(
            isinstance(node, Var) and RegisterMethod.of_type(node.type)
        )

    def _registry_class(self, fullname: str, method: str) -> TypeInfo | None:
        """mypy names a method after the receiver's class, which may be any subclass."""
        receiver, _, name = fullname.rpartition(".")
        cls = self._node(receiver) if name == method else None
        return cls if isinstance(cls, TypeInfo) and cls.has_base(names.REGISTRY) else None

    def _node(self, fullname: str) -> SymbolNode | None:
        symbol = self.lookup_fully_qualified(fullname)
        return symbol.node if symbol else None


def _owner(cls: SymbolNode | None, method: str) -> str | None:
    """The class that a method is inherited from. One that overrides it may mean something else."""
    owner = cls.get_containing_type_info(method) if isinstance(cls, TypeInfo) else None
    return owner.fullname if owner else None
