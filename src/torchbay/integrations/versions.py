"""Refusing a framework that is absent, or that lacks what its bridge needs."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from torchbay.accelerators.sdk import is_installed
from torchbay.errors import MisconfigurationException

#: The release that each bridge is tested with. Another is taken if it has what the bridge needs.
TESTED = {"accelerate": "1.16", "deepspeed": "0.20", "lightning": "2.6", "transformers": "5.27"}


def unsupported(package: str, problem: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{package} {importlib.metadata.version(package)} does not work with torchbay: {problem}. "
        f"Install '{package}=={TESTED[package]}.*', which is tested."
    )


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    """Around a bridge's imports, so that a missing framework or name gets a remedy."""
    if not is_installed(package):
        raise ModuleNotFoundError(
            f"This module needs the package {package!r}. Install torchbay's {package!r} extra.",
            name=package,
        )
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise unsupported(package, str(error)) from error
