"""The registry of strategies, and which of them a run gets."""

import functools
from collections.abc import Sequence

from torchbay.accelerators.table import VENDOR_STRATEGIES, import_path
from torchbay.core.messages import did_you_mean
from torchbay.core.registry import Registry
from torchbay.errors import MisconfigurationException
from torchbay.selection.backend import Backend
from torchbay.strategies.protocols import Strategy

SINGLE = "single"
_GENERAL = {
    SINGLE: "torchbay.strategies.single:Single",
    "ddp": "torchbay.strategies.ddp:DDP",
    "fsdp": "torchbay.strategies.fsdp:FSDP",
}

strategies = Registry(Strategy)
for _name, _path in (_GENERAL | VENDOR_STRATEGIES).items():
    strategies._defer(
        _name, functools.partial(import_path, _path), description="", origin="built-in"
    )


def supported_strategies(backend: Backend) -> Sequence[str]:
    hook = backend.hooks.supported_strategies
    return backend.ask("supported_strategies", hook) if hook else list(_GENERAL)


def choose_strategy(wanted: object, backend: Backend, devices: int) -> tuple[str, Strategy]:
    if wanted != "auto" and wanted not in strategies:
        raise MisconfigurationException(
            f"strategy={wanted!r} is not a strategy.{did_you_mean(wanted, strategies)} "
            f"Use 'auto' or one of: {', '.join(strategies)}."
        )
    supported = supported_strategies(backend)
    possible = [name for name in supported if devices == 1 or name != SINGLE]
    if not possible:
        raise MisconfigurationException(
            f"The backend {backend.name!r} has no strategy for {devices} devices: it supports "
            f"{list(supported)}. Pass devices=1."
        )
    default = SINGLE if SINGLE in possible else possible[0]
    name = default if wanted == "auto" else str(wanted)
    if name not in possible:
        raise MisconfigurationException(
            f"strategy={name!r} cannot run on {devices} device(s) of the backend "
            f"{backend.name!r}. Use 'auto' or one of: {', '.join(possible)}."
        )
    if devices == 1 and name in _GENERAL:  # There is nothing to share.
        name = SINGLE
    return name, strategies.get(name)
