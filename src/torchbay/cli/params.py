"""The option ``--param KEY=VALUE``."""

import re
from collections.abc import Sequence

from torchbay.core.messages import short_repr
from torchbay.core.registry import Registry
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Accelerator
from torchbay.selection.choice import look_up


def with_params(
    name: str, params: Sequence[str], registry: Registry[Accelerator]
) -> str | Spec[Accelerator]:
    """The backend's spec with those init params; without any, just its name."""
    if not params:
        return name
    if name.strip().lower() == "auto" or ":" in name:
        raise MisconfigurationException(
            f"--param needs a backend's plain name, but got {short_repr(name)}. "
            "`torchbay list` shows the names."
        )
    values: dict[str, str] = {}
    for param in params:
        key, equals, value = param.partition("=")
        key = key.strip()
        if not (key and equals):
            start = re.sub(r"(?s)\W.*", "...", param)  # The rest may be a secret.
            raise MisconfigurationException(
                f"--param {short_repr(start)}: write it as KEY=VALUE, as in --param cores=2."
            )
        if key in values:
            raise MisconfigurationException(
                f"--param {short_repr(key)} is given twice. Give it once; for a list, separate "
                "the items with commas."
            )
        values[key] = value
    name, registry = look_up(name, registry)
    return registry.from_config({"name": name, "init_params": values})
