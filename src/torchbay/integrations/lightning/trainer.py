"""Arguments for ``lightning.Trainer``."""

from __future__ import annotations

from typing import Any, TypedDict

import torch
from lightning import pytorch as pl
from lightning.pytorch.accelerators import Accelerator as LightningAccelerator
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from torchbay.core.registry import Registry
from torchbay.engine.models import move_model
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
from torchbay.selection.device import device_stats
from torchbay.selection.grammar import DevicesArgument
from torchbay.selection.placement import AcceleratorArgument


class TrainerKwargs(TypedDict):
    accelerator: LightningAccelerator
    devices: int
    strategy: Strategy


def trainer_kwargs(
    accelerator: AcceleratorArgument = "auto",
    devices: DevicesArgument = "auto",
    *,
    precision: str | int = "32-true",
    strategy: str = "auto",
    registry: Registry[Accelerator] | None = None,
) -> TrainerKwargs:
    """For ``lightning.Trainer(**trainer_kwargs("sota", devices=2))``. Arguments as for `Engine`.

    `strategy` is ``"auto"``, ``"single"``, ``"ddp"`` or ``"fsdp"``.

    The backend is torn down after each run. Under ``fsdp``, and on a device where
    ``torch.inference_mode`` fails, evaluation uses ``no_grad``. A module that ``configure_model``
    has itself passed to ``fully_shard`` is neither sharded nor moved.
    """
    options = Options.of(accelerator, devices, precision, strategy, registry)

    class TorchbayAccelerator(_Accelerator):
        bridge = options.bridge

    first, count = options.bridge.devices[0], len(options.bridge.devices)
    for theirs in (CUDAAccelerator, MPSAccelerator):
        if theirs.name() == first.type:  # Or Lightning would warn that the GPU is not used.
            theirs.register(TorchbayAccelerator)
    chosen: _Hooked = build_strategy(options, _Single, _Ddp, _Fsdp)
    if options.mixed:
        chosen.precision_plugin = MixedPrecision(options.mixed, first.type)
    return {"accelerator": TorchbayAccelerator(), "devices": count, "strategy": chosen}


class _TrainerView:
    """Lightning's Trainer, with the names that the ``setup`` hook is promised."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self.device, self.rank = trainer.strategy.root_device, trainer.global_rank

    def __getattr__(self, name: str) -> object:
        return getattr(self._trainer, name)


class _Accelerator(Adapter, LightningAccelerator):
    def setup(self, trainer: pl.Trainer) -> None:
        if setup := self.bridge.backend.hooks.setup:
            setup(_TrainerView(trainer))
        if isinstance(trainer.strategy, _Fsdp) or not _has_inference_mode(trainer):
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                loop.inference_mode = False

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, float]:
        return device_stats(self.bridge.backend.hooks, torch.device(device))


def _has_inference_mode(trainer: pl.Trainer) -> bool:
    """On XLA, a layer fails under ``torch.inference_mode`` as it transposes its weight."""
    weight = torch.ones(2, 2, device=trainer.strategy.root_device, requires_grad=True)
    try:
        with torch.inference_mode():
            torch.nn.functional.linear(torch.ones_like(weight), weight)
    except RuntimeError:
        return False
    return True


class _Hooked(BackendMixin, Strategy):
    def _configure_launcher(self) -> None:
        self.options.require_precision(self.precision_plugin)
        super()._configure_launcher()

    def model_to_device(self) -> None:
        if self.model is not None:
            move_keeping_parameters(self.model, self.root_device)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        self.options.bridge.mark_step()

    def teardown(self) -> None:
        # Lightning's own move back to the host would untie tied weights.
        if self.lightning_module is not None and not isinstance(self.lightning_module, FSDPModule):
            move_model(self.lightning_module, torch.device("cpu"))
        super().teardown()


class _Single(_Hooked, SingleDeviceStrategy):
    pass


class _Ddp(DistributedMixin, _Hooked, DDPStrategy):
    def determine_ddp_device_ids(self) -> None:
        """Given ids, Lightning opens a CUDA stream, whatever the kind of device."""


class _Fsdp(FsdpMixin, _Hooked, ModelParallelStrategy):
    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup(self, trainer: pl.Trainer) -> None:
        """Unlike Lightning's own, this needs no ``configure_model``."""
        module = trainer.lightning_module
        if not module.automatic_optimization:
            raise MisconfigurationException(
                "strategy='fsdp' needs automatic_optimization, because it reduces gradients only "
                "after training_step has returned. Use strategy='ddp', or Fabric."
            )
        trainer.accelerator.setup(trainer)
        self.precision_plugin.convert_module(module)  # In place, as for "bf16-true".
        if not isinstance(module, FSDPModule):
            shard_for_lightning(module, self.root_device, self.device_mesh)
            # Lightning calls these in place of `forward`.
            for step in ("training_step", "validation_step", "test_step", "predict_step"):
                if is_overridden(step, module):
                    register_fsdp_forward_method(module, step)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._reshard()
        return super().lightning_module_state_dict()

    def on_validation_end(self) -> None:
        self._reshard()

    on_test_end = on_predict_end = on_validation_end

    def _reshard(self) -> None:
        """A forward pass without a backward one leaves whole copies in place of the shards."""
        module: object = self.lightning_module
        if isinstance(module, FSDPModule):
            module.reshard()
