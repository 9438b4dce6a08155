"""When each check on a registration is made, and how its findings are reported."""

from typing import Any

from torchbay.core.contract import Contract
from torchbay.core.decorator_order import SWAP_DECORATORS, init_is_pending, was_replaced
from torchbay.core.messages import listed, qualified_name, short_repr, warn
from torchbay.core.parameters import Parameters, without_type_arguments
from torchbay.core.required import REQUIRED
from torchbay.core.spec import Spec, require_factory
from torchbay.errors import ContractError


def validate_spec(contract: Contract, name: str, spec: Spec[object]) -> None:
    """Check all that can be known without building."""
    require_factory(spec.factory)
    factory = without_type_arguments(spec.factory)
    problems = contract.problems(factory, is_class=True) if isinstance(factory, type) else []
    problems += Parameters.of(factory).problems(spec.init_params)
    if init_is_pending(factory, spec.init_params):
        problems.append(SWAP_DECORATORS)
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
    if was_replaced(spec.factory):
        _refuse_any([f"a newer class has replaced it; {SWAP_DECORATORS}"], contract, name, spec)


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
