"""What backends share in looking for hardware: matching indices to devices, and finding an SDK."""

import importlib
import importlib.util
import os
import sys

from torchbay.core.messages import describe_error
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices


def existing_indices(devices: Devices, found: int, *visibility_variables: str) -> list[int]:
    """The indices that `devices` stands for, on a machine that has `found` devices."""
    indices = list(range(devices)) if isinstance(devices, int) else list(devices)
    if max(indices) < found:
        return indices
    asked = f"{devices} devices were" if isinstance(devices, int) else f"index {max(indices)} was"
    present = "1 was" if found == 1 else f"{found} were"
    raise MisconfigurationException(
        f"{asked} asked for, but {present} found{visibility(*visibility_variables)}. "
        f"Ask for at most {found}, with indices below {found}, or pass devices='auto'."
    )


def visibility(*variables: str) -> str:
    """The variables that are set and may hide devices, in brackets after a space; or nothing."""
    settings = [f"{name}={os.environ[name]!r}" for name in variables if name in os.environ]
    return f" ({', '.join(settings)})" if settings else ""


def is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def import_problem(module: str) -> str | None:
    """Import the module, and say why if that cannot be done."""
    package = module.partition(".")[0]
    if not is_installed(package):
        return f"{package} is not installed"
    try:
        importlib.import_module(module)
    except (ImportError, AssertionError, OSError) as error:  # SDKs assert on torch's version.
        return f"{package} failed to import ({describe_error(error)})"
    return None
