"""FSDP2 in one worker, with what it needs to give one device's gradients."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from torchbay.core.messages import short_repr, warn
from torchbay.distributed.dtensors import is_sharded, split_like
from torchbay.distributed.meshes import mesh_over
from torchbay.distributed.trees import leaves
from torchbay.errors import MisconfigurationException
from torchbay.strategies.buffers import BufferSync
from torchbay.strategies.fsdp.precision import LOW_PRECISIONS, keep_autocast_types
from torchbay.strategies.fsdp.units import Wrap, keep_recurrent_weights, units_of
from torchbay.strategies.fsdp.weights import Weight, weights_of
from torchbay.strategies.lockstep import Lockstep
from torchbay.strategies.protocols import BackwardPass, OptimizerStep, StrategyContext
from torchbay.strategies.single import SingleRuntime

_ORDER_MISMATCH = (
    "Under strategy='fsdp', the ranks ran different blocks of the model, or ran them in a "
    "different order, so the weights cannot be gathered. Keep data-dependent branches inside one "
    "block, with FSDP(wrap={ThatBlock}), or use strategy='ddp'."
)


class FSDPRuntime(SingleRuntime):
    """`no_sync` does nothing: skipping the reduce-scatter would keep full gradients in memory."""

    def __init__(
        self, context: StrategyContext, wrap: Wrap | None, replicas: int, gathers_low: bool
    ) -> None:
        self._context, self._wrap, self._replicas = context, wrap, replicas
        self._dtype = LOW_PRECISIONS.get(context.target.precision) if gathers_low else None
        self._lockstep = Lockstep(context, _ORDER_MISMATCH)
        self._weights: dict[nn.Module, list[Weight]] = {}
        self._buffers: dict[nn.Module, BufferSync] = {}
        self._units = 0
        self._is_filler = False

    def prepare_in_parts(self, model: nn.Module, place: Callable[[nn.Module], None]) -> None:
        if any(isinstance(each, FSDPModule) for each in model.modules()):
            raise MisconfigurationException(
                f"Part of the {type(model).__name__} is sharded already. Under strategy='fsdp', "
                "prepare either the whole model or its parts."
            )
        units = units_of(model, self._wrap)
        if self._wrap and len(units) == 1 and not self._weights:
            warn(
                f"wrap={short_repr(self._wrap)} matches no part of the {type(model).__name__} "
                "that can be sharded on its own, so every forward pass gathers the whole model."
            )
        policy = MixedPrecisionPolicy()
        if self._dtype:
            policy = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
            keep_autocast_types(model, self._dtype, self._context.device.type)
        keep_recurrent_weights(model)
        self._weights[model] = []
        for unit in units:
            weights = list(weights_of(unit))
            place(unit)
            # Before FSDP's own, which starts to gather as the backward pass reaches the unit.
            self._units += 1
            unit.register_forward_hook(functools.partial(self._after_forward, self._units, weights))
            # The root too, or `model.parameters()` would give temporary copies after a forward.
            fully_shard(unit, mesh=self._mesh, mp_policy=policy, reshard_after_forward=True)
            unit.register_forward_pre_hook(
                functools.partial(self._check_order, self._units), prepend=True
            )
            unit.register_forward_pre_hook(functools.partial(self._watch_gathered, weights))
            self._weights[model] += weights
        model.register_forward_hook(self._lockstep.check)
        model.register_load_state_dict_pre_hook(_shard_full_tensors)  # type: ignore[no-untyped-call]
        if callable(getattr(model, "generate", None)):
            register_fsdp_forward_method(model, "generate")

    def prepare(self, model: nn.Module) -> None:
        if added := [name for name, each in model.named_parameters() if not is_sharded(each)]:
            raise MisconfigurationException(
                f"strategy='fsdp' cannot shard the parameters {added[:5]}, which were added after "
                "prepare. Build the whole model first, or prepare the new module separately."
            )
        for weight in self._weights[model]:
            weight.take_sharded()
        self._buffers[model] = BufferSync(model, self._context.collectives)

    def backward(self, backward: BackwardPass) -> None:
        self._is_filler = backward.is_filler
        try:
            torch.autograd.backward(backward.loss)
        finally:
            self._is_filler = False

    def before_step(self, step: OptimizerStep) -> None:
        weights = [each for model in step.models for each in self._weights[model]]
        used_anywhere = self._lockstep.check_and_merge([each.is_used for each in weights])
        for weight, is_used in zip(weights, used_anywhere, strict=True):
            if weight.gathered is not None and weight.gathered.grad is not None:
                raise MisconfigurationException(
                    f"Under strategy='fsdp', the gradient of {weight.path} was not averaged. "
                    "torch loses it when one backward pass reaches a block twice through "
                    "reentrant checkpointing. Pass use_reentrant=False to checkpoint."
                )
            weight.is_used = True  # A gradient that the program assigns next must stay.
            if not is_used:  # As on one device, it gets no momentum and no weight decay.
                weight.sharded.grad = None

    def after_step(self, step: OptimizerStep) -> None:
        for model in step.models:
            self._buffers[model]()

    def _check_order(self, unit: int, *_: object) -> None:
        self._lockstep.note_and_check_early(unit)

    def _watch_gathered(self, weights: list[Weight], *_: object) -> None:
        for weight in weights:
            weight.require_data_not_replaced()
            weight.begin_forward()
            gathered = weight.module.get_parameter(weight.name)
            if gathered is not weight.gathered and gathered.requires_grad:
                weight.gathered = gathered
                gathered.register_hook(functools.partial(self._on_gradient, weight))  # type: ignore[no-untyped-call]
                for hook in weight.accumulation_hooks:
                    gathered.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _on_gradient(self, weight: Weight, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if self._is_filler:
            return torch.zeros_like(gradient)
        weight.is_used, dtype = True, gradient.dtype
        # A sharded parameter is in no graph, so torch would never call its hooks.
        later = weight.sharded._backward_hooks or {}  # noqa: SLF001
        for hook in (*weight.gradient_hooks, *later.values()):
            changed = hook(gradient.to(weight.sharded.dtype))
            gradient = gradient if changed is None else changed
        return gradient.to(dtype)

    def _after_forward(
        self, unit: int, weights: list[Weight], module: nn.Module, inputs: object, output: object
    ) -> object:
        for weight in weights:
            weight.require_not_edited()
        if isinstance(output, Tensor) and output.requires_grad and output._base is not None:  # noqa: SLF001
            output = output.clone()  # A later change in place would drop a view's hooks.
        tensors = [t for t in leaves(output) if isinstance(t, Tensor) and t.requires_grad]
        if tensors:
            hook = functools.partial(self._before_backward, unit, weights)
            torch.autograd.graph.register_multi_grad_hook(tensors, hook, mode="any")
        return output

    def _before_backward(self, unit: int, weights: list[Weight], gradient: object) -> None:
        """FSDP sends only the gradients that exist, so ranks that branch need all to exist."""
        self._check_order(-unit)
        for weight in weights:
            gathered = weight.gathered
            if gathered is not None and gathered.requires_grad and gathered.grad is None:
                weight.is_used &= weight.sharded.grad is not None
                gathered.grad = torch.zeros_like(gathered)

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        kind, size = self._context.device.type, self._context.collectives.world_size
        if self._replicas == 1:
            return init_device_mesh(kind, (size,))
        # By hand, because a mesh would make its groups without our timeout.
        ranks = torch.arange(size, device="cpu").view(self._replicas, -1)
        limit = datetime.timedelta(seconds=self._context.timeout)
        groups = [
            dist.new_subgroups_by_enumeration(each.tolist(), limit)[0]  # type: ignore[no-untyped-call]
            for each in (ranks.T, ranks)
        ]
        return mesh_over(groups, kind)


# Any: torch's hook is untyped.
def _shard_full_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take what `Worker.state_dict` gives."""
    for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
        if isinstance(value := state.get(name), Tensor) and not is_sharded(value):
            state[name] = split_like(value, parameter)
