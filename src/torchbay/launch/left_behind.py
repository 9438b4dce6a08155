"""Warning of what the script has done to its own process, and that no worker will have."""

import sys
from collections.abc import Iterator
from types import FunctionType

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchbay.core.messages import warn
from torchbay.launch.pickling import USE_TORCHRUN
from torchbay.launch.sources import is_own, namespace

# Their hooks show errors and warnings, which the caller still does for its workers.
_REPORTERS = ("sys", "threading", "warnings")


def warn_of_left_behind() -> None:
    modes = [*_function_modes(), *_get_current_dispatch_mode_stack()]
    names = [
        f"the active {type(each).__name__}" for each in modes if not isinstance(each, DeviceContext)
    ]
    names += (f"its own {name}" for name in _patches())
    if names:
        warn(
            f"The workers will not have what the script has here: {', '.join(names[:10])}"
            f"{', and more' * (len(names) > 10)}. Set that up inside the worker, {USE_TORCHRUN}."
        )


def default_device() -> str:
    """``torch.get_default_device()`` would start the device's runtime."""
    chosen = [each.device for each in _function_modes() if isinstance(each, DeviceContext)]
    return str(chosen[-1] if chosen else torch.device("cpu"))


def _function_modes() -> list[object]:
    return list(_get_current_function_mode_stack())  # type: ignore[no-untyped-call]


def _patches() -> Iterator[str]:
    """The places in libraries, and in their classes, that hold a function of the script's."""
    script = namespace(sys.modules.get("__main__"))
    for name, module in list(sys.modules.items()):
        variables = namespace(module)
        if variables.get("__name__") != name or name in _REPORTERS or is_own(name):
            continue
        holders = [(name, variables)]
        for key, value in list(variables.items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                holders.append((f"{name}.{key}", vars(value)))
        for path, members in holders:
            for key, value in list(members.items()):
                if type(value) is FunctionType and value.__globals__ is script and key != "_":
                    yield f"{path}.{key}"
