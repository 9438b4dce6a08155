"""The registry of strategies. The built-in ones are listed by path, so this imports no torch."""

from torchbay.core.registry import Registry
from torchbay.strategies.protocols import Strategy

_HERE = "torchbay.strategies"
_DEEPSPEED = "torchbay.integrations.deepspeed.strategy"
_XLA = "torchbay.integrations.xla.strategies"

#: Name to import path and description.
BUILT_IN = {
    "single": (f"{_HERE}.single:Single", "One device, in the calling process"),
    "ddp": (f"{_HERE}.ddp:DDP", "A full copy of the model on each device, with torch's DDP"),
    "fsdp": (f"{_HERE}.fsdp:FSDP", "A model sharded across the devices, with torch's FSDP2"),
    "deepspeed": (f"{_DEEPSPEED}:DeepSpeed", "DeepSpeed's ZeRO, at stage 2"),
    "xla_spmd": (f"{_XLA}:XlaSPMD", "One process for all XLA devices of a machine"),
    "xla_ddp": (f"{_XLA}:XlaDDP", "One process for each XLA device"),
}
#: Strategies that need nothing of a device beyond what the second one needs.
IMPLIED_BY = {"deepspeed": "ddp"}

#: The built-in and installed strategies. ``strategy=`` looks its names up here.
registry = Registry(Strategy, entry_points="torchbay.strategies")
for _name, (_path, _description) in BUILT_IN.items():
    registry.add_lazy(_name, _path, description=_description, origin="built-in")
