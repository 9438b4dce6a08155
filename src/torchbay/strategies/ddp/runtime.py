"""When ddp averages which model's gradients.

With one model, `Worker.backward` sends buckets during the backward pass. In any other case the
ranks may differ in what they reach, so they finish their pass first, and agree on what to send.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchbay.distributed.groups import HOST, new_group
from torchbay.errors import MisconfigurationException
from torchbay.strategies.autograd_graph import (
    AfterBackward,
    is_in_backward,
    reachable_leaves,
    trainable,
)
from torchbay.strategies.buffers import BufferSync
from torchbay.strategies.ddp.buckets import (
    GradientBuckets,
    HostBuckets,
    SparseRows,
    gradients_set_aside,
)
from torchbay.strategies.ddp.drift import DriftCheck
from torchbay.strategies.lockstep import Lockstep
from torchbay.strategies.protocols import BackwardPass, OptimizerStep, StrategyContext

_UNEQUAL_PASSES = (
    "Some ranks ran more backward passes through the prepared models than others, so their "
    "gradients cannot be paired. Call worker.backward equally often on every rank, or put the "
    "passes that only some ranks run inside worker.no_sync(model)."
)


@attrs.define(eq=False)
class _Replica:
    sync_buffers: BufferSync
    drift: DriftCheck
    #: Its parameters when it was last prepared. The engine refuses to step with any others.
    held: list[nn.Parameter] = attrs.Factory(list)
    #: Those that have ever been trainable, but for those that an earlier model shares.
    parameters: list[nn.Parameter] = attrs.Factory(list)
    #: Their identities, types and shapes, which `buckets` is built for.
    layout: object = None
    #: Made when it is first needed, so that a model which only evaluates costs nothing.
    buckets: GradientBuckets | HostBuckets | None = None
    is_in_no_sync: bool = False
    #: Whether a gradient of this rank has changed since the last average.
    is_touched: bool = False
    #: Whether that may be so on some rank. All ranks hold the same value.
    is_in_doubt: bool = True
    #: The gradients as the last step left them, each with its count of changes in place.
    stepped: list[tuple[weakref.ref[Tensor], int] | None] = attrs.Factory(list)

    def remember_gradients(self) -> None:
        gradients = (each.grad for each in self.parameters)
        self.stepped = [None if g is None else (weakref.ref(g), g._version) for g in gradients]  # noqa: SLF001

    def has_assigned_gradients(self) -> bool:
        """Whether the program has set some itself, as from ``torch.autograd.grad``."""
        kept = {(id(each[0]()), each[1]) for each in self.stepped if each}
        gradients = (each.grad for each in self.parameters)
        return any(g is not None and (id(g), g._version) not in kept for g in gradients)  # noqa: SLF001

    def drop_buckets(self) -> None:
        if self.buckets:
            self.buckets.close()
        self.buckets = None


class DDPRuntime:
    def __init__(
        self,
        context: StrategyContext,
        *,
        bucket_cap_mb: float | None,
        searches_graph: bool,
        add_comm_hook: Callable[[DistributedDataParallel], None] | None,
    ) -> None:
        self._context, self._bucket_cap_mb = context, bucket_cap_mb
        self._searches_graph, self._add_comm_hook = searches_graph, add_comm_hook
        # Then sending a bucket blocks, which during a backward pass could deadlock the ranks.
        self._is_staged = context.collectives.distributed_backend == HOST
        self._replicas: dict[nn.Module, _Replica] = {}
        self._trained: list[_Replica] = []
        self._structure: object = None
        self._sparse = SparseRows(context.collectives)
        self._after_direct_backward = AfterBackward(self._average_after_direct_backward)
        self._is_in_own_backward = False
        self._lockstep = Lockstep(context, _UNEQUAL_PASSES)
        self._hooks = contextlib.ExitStack()

    def prepare(self, model: nn.Module) -> None:
        sync_buffers = BufferSync(model, self._context.collectives)
        is_new = model not in self._replicas
        drift = DriftCheck(model, self._context.collectives)
        replica = self._replicas.setdefault(model, _Replica(sync_buffers, drift))
        replica.sync_buffers, replica.is_in_doubt = sync_buffers, True
        replica.held = list(model.parameters())
        known = {id(each) for other in self._trained for each in other.parameters}
        self._follow_changes()
        late = (each for each in replica.parameters if id(each) not in known)
        if not is_new and any(each.grad is not None for each in late):
            raise MisconfigurationException(
                f"The new parameters of the {type(model).__name__} have gradients already, which "
                "came from each rank's own values. Call worker.prepare(model) right after changing "
                "a model, before its next forward pass."
            )

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        replica = self._replicas[model]
        before, replica.is_in_no_sync, replica.is_in_doubt = replica.is_in_no_sync, True, True
        try:
            yield
        finally:
            replica.is_in_no_sync, replica.is_in_doubt = before, True

    def backward(self, backward: BackwardPass) -> None:
        self._follow_changes()
        if len(self._trained) != 1 or self._trained[0].is_in_no_sync:
            self._backpropagate(backward)
            self._average_touched([each for each in self._trained if not each.is_in_no_sync])
            return
        (replica,) = self._trained
        reachable = reachable_leaves(backward.loss) if self._searches_graph else None
        if backward.is_filler or self._is_staged or (self._searches_graph and reachable is None):
            self._backpropagate(backward)
            self._average(replica)
        else:
            self._average(replica, backward, reachable)

    def before_step(self, step: OptimizerStep) -> None:
        if is_in_backward():
            raise MisconfigurationException(
                "An optimizer stepped inside the backward pass, where ddp has not averaged the "
                "gradients yet. Step after backward has returned."
            )
        replicas = [self._replicas[model] for model in step.models]
        if any(each.is_in_doubt for each in replicas):
            self._follow_changes()
            for each in replicas:
                each.is_touched |= each.is_in_doubt and each.has_assigned_gradients()
            self._average_touched([each for each in self._trained if each in replicas], True)
        if isinstance(step.optimizer, torch.optim.SparseAdam):
            for group in step.optimizer.param_groups:
                for parameter in group["params"]:
                    self._sparse.make_sparse(parameter)

    def after_step(self, step: OptimizerStep) -> None:
        self._lockstep.note()
        for model in step.models:
            replica = self._replicas[model]
            replica.is_in_doubt = True
            replica.remember_gradients()
            replica.sync_buffers()
            replica.drift.after_step()

    def close(self) -> None:
        self._hooks.close()
        for replica in self._replicas.values():
            replica.drop_buckets()

    def _backpropagate(self, backward: BackwardPass) -> None:
        self._is_in_own_backward = True
        try:
            if backward.is_filler:
                # Its branches must not count as used, and zero times its loss may be NaN.
                parameters = [each for replica in self._trained for each in replica.parameters]
                with gradients_set_aside(parameters), self._sparse.paused():
                    torch.autograd.backward(backward.loss)
            else:
                torch.autograd.backward(backward.loss)
        finally:
            self._is_in_own_backward = False

    def _average(
        self,
        replica: _Replica,
        during: BackwardPass | None = None,
        reachable: set[int] | None = None,
    ) -> None:
        buckets = replica.buckets = replica.buckets or self._new_buckets(replica.parameters)
        try:
            buckets.begin(reachable)
            if during:
                self._backpropagate(during)
            buckets.finish()
        except BaseException:
            replica.drop_buckets()  # A reducer cannot start again from half-way.
            raise
        replica.is_touched = replica.is_in_doubt = False

    def _average_after_direct_backward(self) -> None:
        if torch.is_grad_enabled():
            raise MisconfigurationException(
                "Under strategy='ddp', backward(create_graph=True) would keep the graph of this "
                "rank's gradients only. Use torch.autograd.grad for the inner gradients."
            )
        self._follow_changes()
        self._average_touched([each for each in self._trained if not each.is_in_no_sync])

    def _average_touched(self, replicas: Sequence[_Replica], is_stepping: bool = False) -> None:
        if not replicas:
            return
        self._lockstep.note(is_stepping)
        touched = [each.is_touched and each in replicas for each in self._trained]
        for replica, is_touched in zip(self._trained, self._lockstep.merge(touched), strict=True):
            if is_touched:
                self._average(replica)
        for replica in replicas:
            replica.is_in_doubt = False

    def _on_gradient(self, replica: _Replica, parameter: Tensor) -> None:
        replica.is_touched = True
        if parameter.grad is not None and parameter.grad.is_sparse:
            self._sparse.make_dense(parameter)
        if not self._is_in_own_backward and not replica.is_in_no_sync:
            self._after_direct_backward.request()

    def _follow_changes(self) -> None:
        """Notice parameters that have been prepared, thawed or converted."""
        structure = [
            [(id(each), each.requires_grad, each.dtype, each.shape) for each in replica.held]
            for replica in self._replicas.values()
        ]
        if structure == self._structure:
            return
        self._structure = structure
        self._hooks.close()
        trained = {id(each) for replica in self._trained for each in replica.parameters}
        taken: set[int] = set()
        for replica in self._replicas.values():
            own = [each for each in replica.held if id(each) not in taken and _learns(each)]
            taken.update(map(id, own))
            hook = functools.partial(self._on_gradient, replica)
            with trainable(own):
                for each in own:
                    self._hooks.enter_context(each.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            own = [each for each in own if each.requires_grad or id(each) in trained]
            layout = [(id(each), each.dtype, each.shape) for each in own]
            if layout != replica.layout:
                replica.drop_buckets()
                replica.parameters, replica.layout = own, layout
                replica.is_touched |= any(each.grad is not None for each in own)
        self._trained = [each for each in self._replicas.values() if each.parameters]

    def _new_buckets(self, parameters: list[nn.Parameter]) -> GradientBuckets | HostBuckets:
        if self._is_staged and not self._add_comm_hook:
            return HostBuckets(parameters, self._group, self._sparse)
        return GradientBuckets(
            parameters, self._group, self._sparse, self._bucket_cap_mb, self._add_comm_hook
        )

    @functools.cached_property
    def _group(self) -> dist.ProcessGroup:
        """Our own, so that no collective of the program's can pair up with one of ours."""
        return new_group(self._context.timeout)


def _learns(parameter: nn.Parameter) -> bool:
    """Whether it could have a gradient that is worth sending, now or once it is thawed."""
    has_type = parameter.is_floating_point() or parameter.is_complex()
    return has_type and parameter.numel() > 0 and not parameter.is_inference()
