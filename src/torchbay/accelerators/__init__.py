"""The built-in backends, one file for each kind of hardware, and the default registry."""

import importlib
from collections.abc import Iterable
from types import ModuleType

from torchbay.accelerators.accelerator_registry import AcceleratorRegistry
from torchbay.accelerators.table import BUILT_IN
from torchbay.core.messages import describe_error, short_repr, warn
from torchbay.core.registry import Registry, transaction
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator, SupportsRegisterAccelerators


def _default_registry() -> AcceleratorRegistry:
    accelerators = AcceleratorRegistry(Accelerator, entry_points="torchbay.accelerators")
    for name, (path, description) in BUILT_IN.items():
        accelerators.add_lazy(name, path, description=description, origin="built-in")
    # Reading lists the plugins. Then they come before the user's names, whatever is imported first.
    accelerators.keys()
    return accelerators


#: The registry that is used wherever no other is given.
registry = _default_registry()


def call_register_accelerators(
    module: ModuleType | str, /, *, registry: Registry[Accelerator] = registry
) -> None:
    """Run ``register_accelerators(registry)`` on each class of a module that has it.

    A module's classes are those that it or its submodules define, and those that its
    ``__all__`` names. If one call fails, the others are undone. If nothing is registered, it warns.
    """
    source = _as_module(module)
    exported = [getattr(source, name, None) for name in getattr(source, "__all__", ())]
    candidates = dict.fromkeys(
        each
        for each in (*vars(source).values(), *exported)
        if isinstance(each, type) and issubclass(each, SupportsRegisterAccelerators)
    )
    classes = [
        cls
        for cls in candidates
        if f"{cls.__module__}.".startswith(f"{source.__name__}.")
        or any(cls is each for each in exported)
    ]
    with transaction(registry):
        before = dict(registry.items())
        for cls in classes:
            cls.register_accelerators(registry)
        is_unchanged = all(before.get(name) is entry for name, entry in registry.items())
    if not is_unchanged:
        return
    if classes:
        cause = f"register_accelerators of {_names(classes)} added no name."
    elif candidates:
        cause = f"it only imports {_names(candidates)}. To use them, list them in its __all__."
    else:
        cause = "none of its classes has a register_accelerators method."
    warn(f"Nothing was registered from the module {source.__name__!r}: {cause}")


def _names(classes: Iterable[type]) -> str:
    return ", ".join(cls.__name__ for cls in classes)


def _as_module(module: object) -> ModuleType:
    if isinstance(module, ModuleType):
        return module
    if not isinstance(module, str) or not all(part.isidentifier() for part in module.split(".")):
        raise MisconfigurationException(
            f"{short_repr(module)} is not a module: pass a module, or its full name, as in "
            "'acme.backends'."
        )
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MisconfigurationException(
            f"The module {module!r} cannot be imported ({describe_error(error)}). "
            "Check its name, and that it is installed."
        ) from error
