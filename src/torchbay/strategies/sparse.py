"""Sparse gradients under ddp, which averages them as dense ones."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from torchbay.distributed.collectives import Collectives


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
