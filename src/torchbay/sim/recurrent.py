"""The fused LSTM and GRU cells, which torch asks of every device but does not have on the CPU."""

import torch
from torch import Tensor

from torchbay.sim.libraries import ABOVE_AUTOGRAD, implement


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = _biased(input_gates, input_bias).chunk(3, 1)
    carried = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + carried[0]).sigmoid(), (given[1] + carried[1]).sigmoid()
    candidate = (given[2] + reset * carried[2]).tanh()
    return (hidden - candidate) * update + candidate, update


def register() -> None:
    implement(torch.ops.aten._thnn_fused_lstm_cell.default, lstm_cell, *ABOVE_AUTOGRAD)
    implement(torch.ops.aten._thnn_fused_gru_cell.default, gru_cell, *ABOVE_AUTOGRAD)
