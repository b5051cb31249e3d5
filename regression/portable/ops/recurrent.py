"""Recurrent layers as loops of covered ops, in place of oneDNN's and cuDNN's fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""Maps (projected input, projected hidden state, state) to the next state, whose first item is the hidden state."""


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    i, f, g, o = (x + h).chunk(4, -1)  # The input, forget, cell and output gates.
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_update + h_update).sigmoid() * (state[0] - candidate),)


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
    """Run stacked layers of `cell`, given the arguments of `aten.lstm.input`. Return the output and final states."""
    if batch_first:
        x = x.transpose(0, 1)
    directions = 2 if bidirectional else 1
    final_states = []
    params_per_cell = len(parameters) // (layers * directions)
    for layer in range(layers):
        x = F.dropout(x, dropout, train and layer > 0)
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            input_weight, hidden_weight, *rest = parameters[index * params_per_cell : (index + 1) * params_per_cell]
            input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
            state: State = [part[index] for part in ([initial] if isinstance(initial, Tensor) else initial)]
            hidden = []
            for step in F.linear(x.flip(0) if backwards else x, input_weight, input_bias).unbind():
                state = cell(step, F.linear(state[0], hidden_weight, hidden_bias), state)
                if params_per_cell % 2:  # Only an LSTM with `proj_size` has an odd count: its projection comes last.
                    state = F.linear(state[0], rest[-1]), state[1]
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::-1] if backwards else hidden))
            final_states.append(state)
        x = torch.cat(outputs, -1)
    if batch_first:
        x = x.transpose(0, 1)
    return x, *map(torch.stack, zip(*final_states, strict=True))


LAYERS = {
    "lstm.input": partial(_run, _lstm),
    "gru.input": partial(_run, _gru),
    "rnn_tanh.input": partial(_run, lambda x, h, _: ((x + h).tanh(),)),
    "rnn_relu.input": partial(_run, lambda x, h, _: ((x + h).relu(),)),
}
