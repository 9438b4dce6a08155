"""Warning of what the script has done to its own process, and that no worker will have."""

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchbay.core.messages import first_names, warn
from torchbay.launch.pickling import USE_TORCHRUN


def warn_of_modes() -> None:
    modes = [*_function_modes(), *_get_current_dispatch_mode_stack()]
    active = [each for each in modes if not isinstance(each, DeviceContext)]
    warn_of_left_behind([f"the active {type(each).__name__}" for each in active])


def warn_of_left_behind(names: list[str]) -> None:
    if names:
        warn(
            f"The workers will run without {first_names(names, most=10)}, which cannot be sent to "
            f"another process. Set these up inside the worker, {USE_TORCHRUN}."
        )


def default_device() -> str:
    """``torch.get_default_device()`` would start the device's runtime."""
    chosen = [each.device for each in _function_modes() if isinstance(each, DeviceContext)]
    return str(chosen[-1] if chosen else torch.device("cpu"))


def _function_modes() -> list[object]:
    return list(_get_current_function_mode_stack())  # type: ignore[no-untyped-call]
