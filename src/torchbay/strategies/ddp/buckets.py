"""torch's DistributedDataParallel over a list of parameters, with no model to wrap.

DDP sends a bucket once each of its parameters has been reported. Autograd reports those that it
reaches, and we report the others. So every rank sends the same messages in the same order,
whatever it used and whether or not it overlaps them with its backward pass.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from torchbay.distributed.collectives import Collectives
from torchbay.distributed.groups import buckets_of
from torchbay.errors import MisconfigurationException
from torchbay.strategies.autograd_graph import trainable


class SparseRows:
    """The rows that sparse gradients have named. SparseAdam updates those, even at zero."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._masks: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The rows that are named inside are forgotten."""
        before, self._masks = self._masks, {}
        try:
            yield
        finally:
            self._masks = before

    def note(self, parameter: Tensor, gradient: Tensor) -> None:
        if parameter.grad is None or parameter not in self._masks:
            self._masks[parameter] = parameter.new_zeros(len(parameter), dtype=torch.int32)
        self._masks[parameter][gradient.coalesce().indices()[0]] = 1

    def make_dense(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            self._masks.pop(parameter, None)
        elif gradient.is_sparse:
            self.note(parameter, gradient)
            parameter.grad = gradient.to_dense()

    def make_sparse(self, parameter: Tensor) -> None:
        """Every rank must call this, once the gradient has been averaged."""
        if (gradient := parameter.grad) is None or gradient.is_sparse:
            return
        is_named = (gradient.reshape(len(gradient), -1) != 0).any(1).int()
        is_named |= self._masks.pop(parameter, is_named)
        rows = self._collectives.all_reduce(is_named, "max").nonzero().T
        parameter.grad = torch.sparse_coo_tensor(
            rows, gradient[rows[0]], gradient.shape, check_invariants=False
        )


class GradientBuckets:
    """Every rank must make one at the same point, for the same parameters."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        group: dist.ProcessGroup,
        sparse: SparseRows,
        bucket_cap_mb: float | None,
        add_comm_hook: Callable[[DistributedDataParallel], None] | None,
    ) -> None:
        real = next((each for each in parameters if each.is_floating_point()), parameters[0].real)
        parameters = parameters[::-1]  # The usual order of their gradients.
        self._parameters, self._group, self._sparse = parameters, group, sparse
        self._all_used = real.detach().new_ones(len(parameters))
        # Its "gradient" says which parameters have one. It rides in the last bucket, where
        # torch's own search for unused parameters needs another message and pinned memory.
        self._marks = nn.Parameter(torch.zeros_like(self._all_used))
        self._is_lossy = add_comm_hook is not None
        #: The parameters that autograd or we have reported; ``None`` between two averages.
        self._reported: set[int] | None = None
        self._hooks = contextlib.ExitStack()
        with trainable(parameters):
            self.ddp = DistributedDataParallel(
                nn.ParameterList([*parameters, self._marks]),
                process_group=group,
                bucket_cap_mb=bucket_cap_mb,
                init_sync=False,
            )
            # A node loses its hooks unless somebody holds it.
            self._nodes = [get_gradient_edge(each).node for each in parameters]
        self._hooks.callback(self.ddp._remove_autograd_hooks)  # noqa: SLF001
        for at, node in enumerate(self._nodes):
            self._hooks.enter_context(node.register_prehook(functools.partial(self._arrive, at)))
        # DDP would form its buckets after the first pass, in the order in which gradients came.
        # A fixed order makes a resumed run round as an unbroken one does.
        self.ddp.reducer._push_all_rebuilt_params()  # noqa: SLF001
        self.ddp.reducer._rebuild_buckets()  # noqa: SLF001
        if add_comm_hook:
            add_comm_hook(self.ddp)

    def begin(self, reachable: set[int] | None = None) -> None:
        """From now on, send buckets as they fill. What is not `reachable` is complete already."""
        self.ddp.reducer.prepare_for_backward([])
        self._reported = set()
        if reachable is not None:
            self._report([at for at, p in enumerate(self._parameters) if id(p) not in reachable])

    def finish(self) -> None:
        """Send the rest, and wait. Each gradient becomes the mean over the ranks."""
        count = len(self._parameters)
        if len(reported := self._reported or ()) < count:
            self._report([at for at in range(count) if at not in reported])
        self._reported = None
        is_used = [each.grad is not None for each in self._parameters]
        marks = self._all_used
        if not all(is_used):
            marks = torch.tensor(is_used, dtype=marks.dtype, device=marks.device)
        # The reducer finishes at the end of the backward pass that completes its last bucket.
        torch.autograd.backward(self._marks, torch.zeros_like(marks) if self._is_lossy else marks)
        shares, self._marks.grad = self._marks.grad, None
        if self._is_lossy:  # A hook may compress its buckets in any way.
            dist.all_reduce(shares := marks.clone(), group=self._group)
        if shares is not None and not all(is_used):
            # A parameter that no rank used keeps no gradient, as on one device.
            for parameter, share in zip(self._parameters, shares.cpu().tolist(), strict=True):
                if not share:
                    parameter.grad = None

    def close(self) -> None:
        self._hooks.close()

    def _report(self, positions: Sequence[int]) -> None:
        assert self._reported is not None
        self._reported.update(positions)
        for at in positions:
            self._sparse.make_dense(self._parameters[at])
            self.ddp.reducer._autograd_hook(at)  # type: ignore[attr-defined]  # noqa: SLF001

    def _arrive(self, at: int, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[0]) is not None and gradient.is_sparse:
            self._sparse.note(self._parameters[at], gradient)
        if self._reported is None:
            return
        if at in self._reported:
            raise MisconfigurationException(
                f"A parameter of shape {tuple(self._parameters[at].shape)} got another gradient "
                "from a nested backward pass, after ddp had marked it ready for averaging. Keep "
                "find_unused_parameters=True, or pass use_reentrant=False to checkpoint."
            )
        self._reported.add(at)


class HostBuckets:
    """As `GradientBuckets`, for gradients that go through the CPU in any case.

    torch's reducer needs storage and writes through views, which a young device may lack.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], group: dist.ProcessGroup, sparse: SparseRows
    ) -> None:
        self._parameters, self._group, self._sparse = parameters, group, sparse
        self._hooks = contextlib.ExitStack()
        with trainable(parameters):
            for each in parameters:
                hook = unserializable_hook(functools.partial(self._arrive, each))  # type: ignore[no-untyped-call]
                self._hooks.enter_context(each.register_hook(hook))  # type: ignore[no-untyped-call]

    def begin(self, reachable: set[int] | None = None) -> None:
        """Nothing is sent before `finish`."""

    @torch.no_grad()
    def finish(self) -> None:
        users = torch.tensor([int(p.grad is not None) for p in self._parameters], device="cpu")
        dist.all_reduce(users, group=self._group)
        # A parameter that no rank used keeps no gradient, as on one device.
        for bucket in buckets_of(itertools.compress(self._parameters, users.tolist())):
            flat = torch.cat([self._on_host(each).flatten() for each in bucket])
            dist.all_reduce(flat.div_(self._group.size()), group=self._group)
            means = flat.split([each.numel() for each in bucket])  # type: ignore[no-untyped-call]
            for parameter, mean in zip(bucket, means, strict=True):
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(mean.view(parameter.shape))

    def close(self) -> None:
        self._hooks.close()

    def _on_host(self, parameter: Tensor) -> Tensor:
        self._sparse.make_dense(parameter)
        if parameter.grad is None:
            return torch.zeros(parameter.shape, dtype=parameter.dtype, device="cpu")
        return parameter.grad.cpu()

    def _arrive(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.is_sparse:
            self._sparse.note(parameter, gradient)


@contextlib.contextmanager
def gradients_set_aside(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Whatever gradients arise inside are dropped."""
    before = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    try:
        yield
    finally:
        for each, gradient in zip(parameters, before, strict=True):
            each.grad = gradient
