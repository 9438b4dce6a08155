"""The option ``--import MODULE``."""

import importlib
import sys
from collections.abc import Iterable

from torchbay.core.messages import describe_error
from torchbay.errors import MisconfigurationException, TorchbayError


def import_modules(modules: Iterable[str]) -> None:
    for module in modules:
        if "" not in sys.path:
            sys.path.insert(0, "")  # As `python -m torchbay` does, for a module in this folder.
        try:
            importlib.import_module(module)
        except TorchbayError:
            raise
        except Exception as error:
            raise MisconfigurationException(
                f"--import {module!r} failed ({describe_error(error)}). Give the name of a module "
                "that can be imported from this folder, without '.py'."
            ) from error
