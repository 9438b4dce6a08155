"""ZeRO behind the program's own optimizer, which keeps its groups, settings and schedulers.

DeepSpeed rewrites the optimizer that it is given, so it is given a twin.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.errors import MisconfigurationException
from torchbay.integrations.deepspeed.zero.engine import rebuilt, require_elementwise, start_engine
from torchbay.integrations.deepspeed.zero.guards import HiddenGradient, PartitionedParameter
from torchbay.integrations.deepspeed.zero.partitions import Assembler, master_partitions
from torchbay.integrations.deepspeed.zero.states import OptimizerState, add_state_dict_hooks
from torchbay.strategies.autograd_graph import reachable_leaves
from torchbay.strategies.lockstep import Lockstep
from torchbay.strategies.protocols import BackwardPass, StrategyContext

_ORDER_MISMATCH = (
    "Under strategy='deepspeed', the ranks used different parameters, or used them in a "
    "different order, so ZeRO would mix up their gradients. For a model with data-dependent "
    "branches, use strategy='ddp'."
)


class ZeroOptimizer:
    def __init__(
        self,
        context: StrategyContext,
        model: nn.Module,
        optimizer: Optimizer,
        stage: int,
        offload: bool,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self.model, self.optimizer, self._stage = model, optimizer, stage
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._groups = self._trainable_groups()
        self._trained = [each for group in self._groups.values() for each in group]
        self._require_supported()
        self._lockstep = Lockstep(context, _ORDER_MISMATCH)
        self._is_in_backward = self._is_filler = self._has_stepped = False
        self._used: set[Tensor] = set()
        #: For each parameter, what stands in for its gradient, and what ZeRO had left there.
        self._hidden: dict[Tensor, tuple[HiddenGradient, Tensor | None]] = {}
        #: The limit for the next step's gradient norm.
        self.max_norm: float | None = None
        for number, parameter in enumerate(self._trained):
            hook = functools.partial(self._on_gradient, number, parameter)
            cleanups.enter_context(parameter.register_hook(hook))  # type: ignore[no-untyped-call]
        for parameter in self._names:  # ZeRO flattens them, which channels_last would fail.
            parameter.data = parameter.data.contiguous()
        groups = optimizer.param_groups
        twin = rebuilt(
            optimizer, [{**groups[at], "params": [*own]} for at, own in self._groups.items()]
        )
        settings = {"stage": stage, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}
        self._engine = start_engine(context, model, twin, settings, cleanups)
        cleanups.callback(self._unhide)
        zero, rank = self._engine.optimizer, context.collectives.rank
        self._masters = master_partitions(zero, stage, rank)
        is_alone = context.collectives.world_size == 1
        assemble = Assembler(context, None if is_alone else self._lockstep.host_group)
        self._state = state = OptimizerState(optimizer, zero, self._masters, assemble)
        vars(optimizer).update(state_dict=state.get, load_state_dict=state.set)
        if stage == 3:
            add_state_dict_hooks(model, zero, rank, assemble)
            self._watch_gathers()

    def take_over_step(self, after: Callable[[], None]) -> None:
        def step(optimizer: Optimizer, closure: Callable[[], object] | None = None) -> object:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
            after()
            return loss

        # A bound method, because a scheduler wraps the function behind it. The wrapper runs hooks.
        vars(self.optimizer)["step"] = types.MethodType(
            Optimizer.profile_hook_step(step), self.optimizer
        )

    @property
    def gradient_norm(self) -> Tensor:
        return torch.as_tensor(self._engine.optimizer._global_grad_norm).float().reshape(())  # noqa: SLF001

    def backward(self, backward: BackwardPass) -> None:
        self._require_unchanged()
        is_zeroed = self._unhide()
        if self._has_stepped and not all(is_zeroed):
            raise MisconfigurationException(
                "Under strategy='deepspeed', a step clears the gradients, so the next backward "
                "pass cannot add to them. Call optimizer.zero_grad() after each step."
            )
        if not self._has_stepped:
            _require_not_zeroed(is_zeroed)
        # Beforehand where the graph shows it, because messages of unlike sizes fail unhelpfully.
        leaves = reachable_leaves(backward.loss)
        self._lockstep.note(*(id(each) in leaves for each in self._trained) if leaves else ())
        self._lockstep.check()
        self._is_in_backward, self._is_filler, self._has_stepped = True, backward.is_filler, False
        try:
            self._engine.backward(backward.loss.reshape(()))
        finally:
            self._is_in_backward = False
        self._hide()

    def _step(self) -> None:
        self._require_unchanged()
        if self._has_stepped or not self._hidden:
            raise MisconfigurationException(
                "Under strategy='deepspeed', each step needs a backward pass of its own. Call "
                "worker.backward(loss) first."
            )
        _require_not_zeroed(self._unhide())
        is_used = self._lockstep.check_and_merge([each in self._used for each in self._trained])
        if unused := [self._names[p] for p, u in zip(self._trained, is_used, strict=True) if not u]:
            raise MisconfigurationException(
                f"{len(unused)} parameter(s), such as {unused[:3]}, got no gradient, and DeepSpeed "
                "would still update them. Freeze them before prepare, or use another strategy."
            )
        self._state.follow_reset()
        zero = self._engine.optimizer
        for at, twin in zip(self._groups, zero.optimizer.param_groups, strict=True):
            twin.update({**self.optimizer.param_groups[at], "params": twin["params"]})
        # ZeRO steps a copy of the weights, which would undo whatever was loaded or edited since.
        for parameter, place in self._masters.items():
            own = (
                place.partition.cut(parameter.detach())
                if self._stage < 3
                else _local_partition(parameter)
            )
            place.within(place.master).copy_(own[: place.partition.length])
        zero.clip_grad, self.max_norm = self.max_norm or 0.0, None
        self._engine.step()
        self._has_stepped = True
        self._used.clear()
        self._hide()
        if zero.overflow:
            raise MisconfigurationException(
                "The gradients are not finite, so DeepSpeed has skipped a step that torch would "
                "have taken. Find the cause, such as too high a learning rate."
            )

    def _on_gradient(
        self, number: int, parameter: Tensor, gradient: Tensor | None
    ) -> Tensor | None:
        if not self._is_in_backward:
            raise MisconfigurationException(
                "Under strategy='deepspeed', only worker.backward(loss) can compute the gradients "
                "of the parameters. Call it in place of loss.backward()."
            )
        self._lockstep.note(number)
        if self._is_filler and gradient is not None:
            return torch.zeros_like(gradient)
        self._used.add(parameter)
        return None

    def _hide(self) -> None:
        for parameter in self._trained:
            self._hidden[parameter] = (hidden := HiddenGradient.of(parameter)), parameter.grad
            parameter.grad = hidden

    def _unhide(self) -> list[bool]:
        """Give ZeRO its gradients back, and say which of them the program has zeroed."""
        is_zeroed = []
        while self._hidden:
            parameter, (hidden, real) = self._hidden.popitem()
            is_zeroed.append(parameter.grad is not hidden or hidden.is_zeroed)
            parameter.grad = real
        return is_zeroed

    def _watch_gathers(self) -> None:
        for number, module in enumerate(self.model.modules()):
            module.register_forward_pre_hook(lambda *_, at=number: self._lockstep.note(at))
        self.model.register_forward_hook(self._lockstep.check)
        for parameter in self._names:
            if type(parameter) is nn.Parameter:
                parameter.__class__ = PartitionedParameter

    def _trainable_groups(self) -> dict[int, list[Tensor]]:
        groups = (group["params"] for group in self.optimizer.param_groups)
        trainable = ([each for each in group if each.requires_grad] for group in groups)
        return {at: group for at, group in enumerate(trainable) if group}

    def _require_unchanged(self) -> None:
        held = [id(each) for group in self._trainable_groups().values() for each in group]
        if held != [id(each) for each in self._trained]:
            raise MisconfigurationException(
                "Under strategy='deepspeed', the trained parameters are fixed by prepare, but some "
                "have been frozen, unfrozen or added since. Use strategy='ddp' for that."
            )

    def _require_supported(self) -> None:
        trainable = {id(each) for each in self._names if each.requires_grad}
        if not trainable or trainable != {id(each) for each in self._trained}:
            raise MisconfigurationException(
                "Under strategy='deepspeed', the optimizer must hold exactly the trainable "
                f"parameters of the {type(self.model).__name__}. Freeze the others first."
            )
        if odd := [name for each, name in self._names.items() if each.dtype != torch.float32]:
            raise MisconfigurationException(
                f"Under strategy='deepspeed', parameters must be float32, and {odd[:3]} are not. "
                "Build the model in float32, and pass precision='bf16-mixed'."
            )
        require_elementwise(self.optimizer)


def _require_not_zeroed(is_zeroed: list[bool]) -> None:
    if any(is_zeroed):
        raise MisconfigurationException(
            "Under strategy='deepspeed', zero_grad() cannot discard a backward pass. Zero the "
            "gradients only after a step, and to leave out a batch, skip its backward pass."
        )


# Any: DeepSpeed adds this attribute to the parameter.
def _local_partition(parameter: Any) -> Tensor:
    own: Tensor = parameter.ds_tensor.detach()
    return own
