"""When each check on a registration is made, and how its findings are reported."""

import inspect
import sys
from collections.abc import Collection
from typing import Any

from torchbay.core.contract import Contract
from torchbay.core.messages import listed, qualified_name, short_repr, warn
from torchbay.core.signatures import REQUIRED, Parameters, without_type_arguments
from torchbay.core.spec import Spec, require_factory
from torchbay.core.value_types import ValueTypes
from torchbay.errors import ContractError

_SWAP_DECORATORS = (
    "if an attrs or dataclass decorator is written above `@...register(...)`, swap the two: "
    "`register` goes on top"
)
_FIELD_PLACEHOLDERS = {"attr._make._CountingAttr", "dataclasses.Field"}


def validate_spec(contract: Contract, name: str, spec: Spec[object]) -> None:
    """Check all that can be known without building."""
    require_factory(spec.factory)
    factory = without_type_arguments(spec.factory)
    problems = contract.problems(factory, is_class=True) if isinstance(factory, type) else []
    parameters = Parameters.of(factory)
    problems += parameters.problems(spec.init_params)
    problems += ValueTypes(spec.factory, parameters).problems(spec.init_params)
    if _init_is_pending(factory, spec.init_params):
        problems.append(_SWAP_DECORATORS)
    _refuse_any(problems, contract, name, spec)
    if isinstance(factory, type):
        _warn_of_misspelt_hooks(contract, factory)


# Any: what an import yields has no static type; the check here is what vouches for it.
def validate_import(contract: Contract, name: str, target: Any) -> Spec[Any]:
    """Check the class, function or spec that a lazy or installed entry points at."""
    spec: Spec[Any] = target
    if not isinstance(target, Spec):
        require_factory(target)
        # An import path has no place for init params, so those without a default come later.
        needed = [each.name for each in Parameters.of(target).named if each.default is REQUIRED]
        spec = Spec(target, dict.fromkeys(needed, REQUIRED))
    validate_spec(contract, name, spec)
    return spec


def validate_before_build(contract: Contract, name: str, spec: Spec[object]) -> None:
    """Check what can have changed since the registration."""
    if _was_replaced(spec.factory):
        _refuse_any([f"a newer class has replaced it; {_SWAP_DECORATORS}"], contract, name, spec)


def validate_product(contract: Contract, name: str, spec: Spec[object], product: object) -> None:
    """Check what only an instance shows: a function's product, and attributes."""
    if problems := contract.problems(product, is_class=False):
        _refuse_any([f"it built {short_repr(product)}", *problems], contract, name, spec)
    if not isinstance(without_type_arguments(spec.factory), type):
        _warn_of_misspelt_hooks(contract, type(product))


def _refuse_any(problems: list[str], contract: Contract, name: str, spec: Spec[object]) -> None:
    if problems:
        role = f"used as the {contract.interface.__name__} {name!r}"
        raise ContractError(listed(f"{qualified_name(spec.factory)} cannot be {role}", problems))


def _warn_of_misspelt_hooks(contract: Contract, cls: type) -> None:
    for message in contract.misspelt_hooks(cls):
        warn(message)


# Decorators apply from the bottom up. Written below `@attrs.define` or `@dataclass`, `register`
# sees a class with no `__init__` yet, and one that slots will replace with a new class.
def _init_is_pending(factory: object, init_params: Collection[str]) -> bool:
    """Whether a class that is being registered seems to have its ``__init__`` still to come."""
    if not isinstance(factory, type) or "__init__" in vars(factory):
        return False
    kinds = {f"{type(each).__module__}.{type(each).__name__}" for each in vars(factory).values()}
    takes_nothing = not any({"__init__", "__new__"} & vars(b).keys() for b in factory.__mro__[:-1])
    return bool(kinds & _FIELD_PLACEHOLDERS) or (bool(init_params) and takes_nothing)


def _was_replaced(factory: object) -> bool:
    """Whether such a decorator has since put a new class under this one's name."""
    if not isinstance(factory, type) or "__init__" in vars(factory) or factory is object:
        return False
    methods = {name: each for name, each in vars(factory).items() if inspect.isfunction(each)}
    twin: object = sys.modules.get(factory.__module__)
    for name in factory.__qualname__.split("."):
        twin = getattr(twin, name, None)
    return (
        isinstance(twin, type)
        and {"__init__", "__slots__"} <= vars(twin).keys()
        and methods.items() <= vars(twin).items()
    )
