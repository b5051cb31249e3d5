"""Recurrent layers as loops of covered ops, in place of oneDNN's and cuDNN's fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""(projected input, projected hidden state, state) -> the next state, whose first item is the hidden state."""


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    i, f, g, o = (x + h).chunk(4, -1)  # The input, forget, cell and output gates.
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_keep + h_keep).sigmoid() * (state[0] - candidate),)


def _run(
    cell: Cell,
    x: Tensor,
    initial: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x, directions, finals = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, []
    each = len(parameters) // (layers * directions)
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, train and layer > 0), []
        for backwards in range(directions):
            index = layer * directions + backwards
            for_input, for_hidden, *rest = parameters[index * each : (index + 1) * each]
            input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
            state: State = [part[index] for part in ([initial] if isinstance(initial, Tensor) else initial)]
            hidden = []
            for step in F.linear(x.flip(0) if backwards else x, for_input, input_bias).unbind():
                state = cell(step, F.linear(state[0], for_hidden, hidden_bias), state)
                if each % 2:  # An LSTM with `proj_size`.
                    state = F.linear(state[0], rest[-1]), state[1]
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::-1] if backwards else hidden))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


LAYERS = {
    "lstm.input": partial(_run, _lstm),
    "gru.input": partial(_run, _gru),
    "rnn_tanh.input": partial(_run, lambda x, h, _: ((x + h).tanh(),)),
    "rnn_relu.input": partial(_run, lambda x, h, _: ((x + h).relu(),)),
}
