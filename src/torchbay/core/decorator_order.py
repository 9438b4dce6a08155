"""Noticing a class that was registered before ``@attrs.define`` or ``@dataclass`` ran on it.

Decorators apply from the bottom up. Written below one of those, ``register`` sees a class with
no ``__init__`` yet, and one that slots will replace with a new class.
"""

import inspect
from collections.abc import Collection

SWAP_DECORATORS = (
    "if an attrs or dataclass decorator is written above `@...register(...)`, swap the two: "
    "`register` goes on top"
)
_FIELD_PLACEHOLDERS = {"attr._make._CountingAttr", "dataclasses.Field"}


def init_is_pending(factory: object, init_params: Collection[str]) -> bool:
    """Whether a class that is being registered seems to have its ``__init__`` still to come."""
    if not isinstance(factory, type) or "__init__" in vars(factory):
        return False
    kinds = {f"{type(each).__module__}.{type(each).__name__}" for each in vars(factory).values()}
    takes_nothing = not any({"__init__", "__new__"} & vars(b).keys() for b in factory.__mro__[:-1])
    return bool(kinds & _FIELD_PLACEHOLDERS) or (bool(init_params) and takes_nothing)


def was_replaced(factory: object) -> bool:
    """Whether such a decorator has since made a new class out of this one."""
    if not isinstance(factory, type) or "__init__" in vars(factory) or factory is object:
        return False
    methods = {name: each for name, each in vars(factory).items() if inspect.isfunction(each)}
    siblings: list[type] = type.__subclasses__(factory.__bases__[0])
    return any(
        twin.__name__ == factory.__name__
        and {"__init__", "__slots__"} <= vars(twin).keys()
        and twin.__module__ == factory.__module__
        and methods.items() <= vars(twin).items()
        for twin in siblings
    )
