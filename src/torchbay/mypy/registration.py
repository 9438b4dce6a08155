"""One registration, and the order of its checks."""

from __future__ import annotations

import attrs
from mypy import errorcodes
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.errorcodes import ErrorCode
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import Context
from mypy.subtypes import find_member
from mypy.types import (
    FunctionLike,
    Instance,
    Overloaded,
    TupleType,
    Type,
    TypeVarType,
    get_proper_type,
)

from torchbay.mypy import names
from torchbay.mypy.capabilities import Implementation, capabilities_of
from torchbay.mypy.dependencies import depend_on
from torchbay.mypy.devices import check_devices
from torchbay.mypy.init_params import Argument, replay
from torchbay.mypy.source import union_items

#: With more missing members than this, mypy itself names none.
_MOST_THAT_MYPY_NAMES = 2


@attrs.frozen
class RegisterMethod:
    """What the type of a registry's ``register`` says about that registry."""

    #: The ``T`` of ``Registry[T]``.
    interface: Type
    #: The keywords that it takes for itself, and so are no init params.
    own_keywords: frozenset[str]
    #: Whether its annotations already refuse a factory that does not conform.
    is_narrowed: bool

    @classmethod
    def of_registry(cls, registry: Type | None) -> RegisterMethod | None:
        instance = get_proper_type(registry)
        if not isinstance(instance, Instance) or not instance.type.has_base(names.REGISTRY):
            return None
        base = next(each for each in instance.type.mro if each.fullname == names.REGISTRY)
        method = find_member("register", instance, instance)
        is_narrowed = bool((known := cls.of_type(method)) and known.is_narrowed)
        interface = map_instance_to_supertype(instance, base).args[0]
        return cls(interface, _keywords_of(method), is_narrowed)

    @classmethod
    def of_type(cls, method: Type | None) -> RegisterMethod | None:
        """For a bound method that was kept in a variable, which has lost sight of its registry."""
        proper = get_proper_type(method)
        for overload in proper.items if isinstance(proper, Overloaded) else ():
            if "init_params" in overload.arg_names and (
                known := cls.of_registrar(overload.ret_type)
            ):
                return attrs.evolve(known, own_keywords=_keywords_of(method))
        return None

    @classmethod
    def of_registrar(cls, registrar: Type) -> RegisterMethod | None:
        instance = get_proper_type(registrar)
        name = instance.type.fullname if isinstance(instance, Instance) else None
        if isinstance(instance, Instance) and name in names.REGISTRARS:
            return cls(instance.args[0], frozenset(), name in names.NARROWED_REGISTRARS)
        return None


@attrs.frozen
class Registration:
    checker: TypeChecker
    method: RegisterMethod
    #: The call of ``register`` or ``add``, or the use of a decorator that was made elsewhere.
    call: Context
    #: Where mypy puts its own error about the factory.
    context: Context

    def check_factory(self, factory: Type, init_params: list[Argument] | None) -> None:
        """`init_params` is ``None`` if they are out of sight."""
        for each in union_items(factory):
            if init_params is not None:
                product = replay(self.checker, each, init_params, self.method.interface, self.call)
            elif isinstance(each, FunctionLike):
                product = erase_typevars(each.items[0].ret_type)
            else:
                continue
            self._check_conformance(product)
            self.check_hooks(product)

    def check_hooks(self, product: Type) -> None:
        """Check what the product owes beyond the interface."""
        depend_on(self.checker, product)
        bases = [base for each in instances_in(self.method.interface) for base in each.type.mro]
        for instance in instances_in(product):
            implementation = Implementation(self.checker, instance, self.call)
            implementation.check(capabilities_of(self.checker, bases))
            for base in bases:
                if base.fullname == names.ACCELERATOR:
                    check_devices(implementation, base)

    def name_missing_members(self, product: Type, context: Context, code: ErrorCode) -> None:
        protocol = get_proper_type(self.method.interface)
        if not isinstance(protocol, Instance) or not protocol.type.is_protocol:
            return
        members = protocol.type.protocol_members
        for instance in instances_in(product):
            missing = [name for name in members if not find_member(name, instance, instance)]
            if missing and (len(missing) > _MOST_THAT_MYPY_NAMES or missing == members):
                self.checker.msg.note(
                    f'"{instance.type.name}" lacks these members of "{protocol.type.name}": '
                    + ", ".join(missing),
                    context,
                    code=code,
                )

    def _check_conformance(self, product: Type) -> None:
        if not self.method.is_narrowed:
            if not self._require_interface(product, self.call):
                self.name_missing_members(product, self.call, errorcodes.ARG_TYPE)
            return
        # This registry's own annotations give the error, but do not say which member is at fault.
        with self.checker.msg.filter_errors(save_filtered_errors=True) as found:
            conforms = self._require_interface(product, self.context)
        for each in found.filtered_errors():
            if each.severity == "note":
                self.checker.msg.note(each.message, self.context, code=errorcodes.TYPE_VAR)
        if not conforms:
            self.name_missing_members(product, self.context, errorcodes.TYPE_VAR)

    def _require_interface(self, product: Type, context: Context) -> bool:
        return self.checker.check_subtype(
            product,
            self.method.interface,
            context,
            "Incompatible factory for this registry",
            "it builds",
            "the registry holds",
            code=errorcodes.ARG_TYPE,
        )


def instances_in(typ: Type) -> list[Instance]:
    """The classes that a value of this type is known to belong to, one for each union item."""
    found = []
    for each in union_items(typ):
        if isinstance(each, TypeVarType):
            found += instances_in(each.upper_bound)
        elif isinstance(each, TupleType):
            found.append(each.partial_fallback)
        elif isinstance(each, Instance):
            found.append(each)
    return found


def _keywords_of(method: Type | None) -> frozenset[str]:
    proper = get_proper_type(method)
    return frozenset(
        name
        for overload in (proper.items if isinstance(proper, FunctionLike) else ())
        for name, kind in zip(overload.arg_names, overload.arg_kinds, strict=True)
        if name is not None and not kind.is_star()
    )
