"""The fused cells that torch's recurrent modules call, and that neither the adapter nor the CPU has."""

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.runtime.native import aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@kernel(aten._thnn_fused_lstm_cell.default, differentiable=True, note="Makes torch.nn.LSTM work.")
def lstm_cell(
    given: Tensor, hidden: Tensor, cell: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(given, given_bias) + _biased(hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@kernel(aten._thnn_fused_gru_cell.default, differentiable=True, note="Makes torch.nn.GRU work.")
def gru_cell(
    given: Tensor, hidden: Tensor, state: Tensor, given_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x = _biased(given, given_bias).chunk(3, 1)
    h = _biased(hidden, hidden_bias).chunk(3, 1)
    reset = torch.sigmoid(x[0] + h[0])
    update = torch.sigmoid(x[1] + h[1])
    candidate = torch.tanh(x[2] + reset * h[2])
    return candidate + update * (state - candidate), update
