"""The fused LSTM and GRU cells, which torch asks of every device but does not have on the CPU."""

import torch

from .traits import ACTIVE

# Registrations last only as long as their library does.
_library = torch.library.Library("aten", "IMPL")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    given = _biased(input_gates, input_bias).chunk(3, 1)
    carried = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + carried[0]).sigmoid(), (given[1] + carried[1]).sigmoid()
    candidate = (given[2] + reset * carried[2]).tanh()
    return (hidden - candidate) * update + candidate, update


def register() -> None:
    # Above autograd, so that the parts bring their own gradients.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        if "no_lstm_cell" not in ACTIVE:
            _library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", gru_cell, key)
