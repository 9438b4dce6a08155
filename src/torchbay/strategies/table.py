"""The registry of strategies. What ships is listed by import path, so that it loads no torch."""

import functools

from torchbay.accelerators.table import import_path
from torchbay.core.entry_points import add_installed
from torchbay.core.registry import Registry
from torchbay.strategies.protocols import Strategy

_HERE = "torchbay.strategies"

#: Name to import path and description.
BUILT_IN = {
    "single": (f"{_HERE}.single:Single", "One device, in the calling process"),
    "ddp": (f"{_HERE}.ddp:DDP", "A whole model on each device, on torch's DDP"),
    "fsdp": (f"{_HERE}.fsdp:FSDP", "A model split among the devices, on torch's FSDP2"),
    "xla_spmd": (f"{_HERE}.xla:XlaSPMD", "One process for all XLA devices of a machine"),
    "xla_ddp": (f"{_HERE}.xla:XlaDDP", "One process for each XLA device"),
}
#: What a backend without ``supported_strategies`` claims.
DEFAULT_CLAIMS = ("single", "ddp", "fsdp")

registry = Registry(Strategy)
for _name, (_path, _description) in BUILT_IN.items():
    registry._defer(
        _name, functools.partial(import_path, _path), description=_description, origin="built-in"
    )
add_installed(registry, _HERE)
