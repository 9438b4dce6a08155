"""Arguments for ``lightning.Fabric``."""

from typing import Any, TypedDict

import torch
from lightning.fabric.accelerators.accelerator import Accelerator as FabricAccelerator
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.model_parallel import ModelParallelStrategy
from lightning.fabric.strategies.single_device import SingleDeviceStrategy
from lightning.fabric.strategies.strategy import Strategy
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakTensorKeyDictionary

from torchbay.core.registry import Registry
from torchbay.errors import MisconfigurationException
from torchbay.integrations.lightning.adapter import Adapter, Options
from torchbay.integrations.lightning.mixins import (
    BackendMixin,
    DistributedMixin,
    FsdpMixin,
    build_strategy,
    shard_for_lightning,
)
from torchbay.integrations.parameters import move_keeping_parameters
from torchbay.protocols import Accelerator
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument


class FabricKwargs(TypedDict):
    accelerator: FabricAccelerator
    devices: int
    strategy: Strategy


def fabric_kwargs(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    precision: str | int = "32-true",
    strategy: str = "auto",
    registry: Registry[Accelerator] | None = None,
) -> FabricKwargs:
    """For ``lightning.Fabric(**fabric_kwargs("sota", devices=2))``. Arguments as for `Engine`.

    `strategy` is ``"auto"``, ``"single"``, ``"ddp"`` or ``"fsdp"``.

    The backend's ``setup`` is never called, and its ``teardown`` only at exit. Under ``fsdp``, an
    optimizer may be built before ``fabric.setup`` if it has no state yet.
    """
    options = Options.of(accelerator, devices, precision, strategy, registry)

    class TorchbayAccelerator(Adapter):
        bridge = options.bridge

    first, count = options.bridge.devices[0], len(options.bridge.devices)
    chosen: _Hooked = build_strategy(options, _Single, _Ddp, _Fsdp)
    if options.mixed:
        chosen.precision = MixedPrecision(options.mixed, first.type)
    return {"accelerator": TorchbayAccelerator(), "devices": count, "strategy": chosen}


class _Hooked(BackendMixin, Strategy):
    def _configure_launcher(self) -> None:
        self.options.require_precision(self.precision)
        super()._configure_launcher()

    def module_to_device(self, module: torch.nn.Module) -> None:
        # Fabric's users build the optimizer first, so the parameters must stay the same objects.
        move_keeping_parameters(module, self.root_device)

    # Any: the arguments go to Lightning unchanged.
    def backward(self, *args: Any, **kwargs: Any) -> None:
        super().backward(*args, **kwargs)
        self.options.bridge.mark_step()


class _Single(_Hooked, SingleDeviceStrategy):
    pass


class _Ddp(DistributedMixin, _Hooked, DDPStrategy):
    def _determine_ddp_device_ids(self) -> None:
        """Given ids, Lightning opens a CUDA stream, whatever the kind of device."""


class _Fsdp(FsdpMixin, _Hooked, ModelParallelStrategy):
    def __init__(self) -> None:
        super().__init__(self._shard, tensor_parallel_size=1, save_distributed_checkpoint=False)
        self._replaced = WeakTensorKeyDictionary()

    def _shard(self, module: torch.nn.Module, mesh: DeviceMesh) -> torch.nn.Module:
        whole = dict(module.named_parameters())
        shard_for_lightning(module, self.root_device, mesh)
        for name, parameter in whole.items():
            if (shard := module.get_parameter(name)) is not parameter:
                self._replaced[parameter] = shard
        return module

    def setup_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Point an optimizer that was built before the model was split at the shards."""
        shards = dict(self._replaced)
        if any(each in shards for each in optimizer.state):
            raise MisconfigurationException(
                f"strategy='fsdp' cannot shard the existing state of this "
                f"{type(optimizer).__name__}. Build the optimizer after fabric.setup_module, and "
                "pass it to setup_optimizers."
            )
        for group in optimizer.param_groups:
            group["params"] = [shards.get(each, each) for each in group["params"]]
        return optimizer
