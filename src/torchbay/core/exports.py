"""Names that a package exports without importing them, because they need torch or an SDK."""

import importlib
import sys
from collections.abc import Callable, Mapping


def lazy_exports(
    package: str, modules: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's ``__getattr__`` and ``__dir__``, given each name's module in torchbay.

    Type checkers must not see that ``__getattr__``, or they would accept any misspelt name.
    """

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchbay.{modules[name]}"), name)

    return get, lambda: sorted({*vars(sys.modules[package]), *modules})
