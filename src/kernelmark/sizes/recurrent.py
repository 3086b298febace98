"""The work of cuDNN's recurrent layers: RNN, LSTM and GRU.

Each token meets each weight matrix once, whatever the layers, directions and projections. What the gates do besides is
elementwise, and too little to count.
"""

from __future__ import annotations

import math

from kernelmark.sizes.call import Call, Formula, Operand, UnknownSizeError, Work, operands_in, stored_bytes


def _weights(call: Call) -> list[Operand]:
    if not (weights := operands_in([call.value(1)])):
        raise UnknownSizeError
    return weights


def _tokens(call: Call) -> int:
    """Count the input's tokens. A packed sequence has one axis for them, and a padded one two."""
    return math.prod(call.tensor(0)[:-1])


def _flops_of_a_pass(call: Call) -> int:
    return 2 * _tokens(call) * sum(weight.elements for weight in _weights(call) if len(weight) == 2)


def _forward(call: Call) -> Work:
    """Count a forward pass. What cuDNN keeps for the backward pass is its own choice, so that is left out."""
    values = call.tensor(0)
    hidden_size, projected_size, is_bidirectional = call.number(7), call.number(8), call.number(13)
    output_bytes = _tokens(call) * (projected_size or hidden_size) * (1 + is_bidirectional) * values.item_bytes
    return Work(values.stored_bytes + stored_bytes(_weights(call)) + output_bytes, _flops_of_a_pass(call))


def _backward(call: Call) -> Work:
    """Count the pass back to the input, which always runs, and that to the weights if they need a gradient."""
    # The last flag of its output_mask is for the weights.
    passes = 1 + call.numbers(21)[3]
    output = operands_in([call.value(6)])[0]
    one_pass_bytes = call.tensor(0).dense_bytes + stored_bytes(_weights(call)) + output.dense_bytes
    return Work(passes * one_pass_bytes, passes * _flops_of_a_pass(call))


FORMULAS: dict[str, Formula] = {r"_cudnn_rnn": _forward, r"_cudnn_rnn_backward": _backward}
