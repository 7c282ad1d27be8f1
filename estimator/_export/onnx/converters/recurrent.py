"""The fused operator of Gluon's RNN, LSTM and GRU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..node import END, Node, Tensor
from .table import converts

# ONNX's operator, and for each of its gates the place of that gate in MXNet's weights.
_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
    "rnn_tanh": ("RNN", [0], {}),
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
}


class _Weights(NamedTuple):
    """Those of one direction of one layer, with the gates in ONNX's order."""

    input: str
    recurrent: str
    projection: str | None
    bias: str


@converts("_rnn_param_concat")
def concatenated_weights(node: Node, *parts: Tensor) -> str:
    return node.Concat(*parts, axis=node["dim"])


@converts("RNN")
def recurrent(node: Node, data: Tensor, flat: Tensor, *states: Tensor) -> list[str]:
    if node["lstm_state_clip_min"] is not None or node["lstm_state_clip_max"] is not None:
        raise NotImplementedError("ONNX cannot clip an LSTM's state")
    if node["use_sequence_length"]:
        raise NotImplementedError("use_sequence_length=True, which MXNet follows only on a GPU")
    directions = ["forward", "reverse"] if node["bidirectional"] else ["forward"]
    all_weights = enumerate(_weights(node, flat, data.shape[2], len(directions)))
    x: str = data
    last_states = []
    for _ in range(node["num_layers"]):
        outputs = []
        for direction, (number, weights) in zip(directions, all_weights):
            first = [node.Slice(state, [number], [number + 1]) for state in states]
            run = _one_direction if weights.projection is None else _with_projection
            output, *last = run(node, x, weights, direction, first)
            outputs.append(output)
            last_states.append(last)
        x = node.Concat(*outputs, axis=2)
    return [x, *(node.Concat(*each, axis=0) for each in zip(*last_states))]


def _weights(node: Node, flat: Tensor, width: int, directions: int) -> Iterator[_Weights]:
    """Cut up MXNet's one vector, which has all matrices first and then all biases."""
    gates, hidden = _KINDS[node["mode"]][1], node["state_size"]
    rows, projected = len(gates) * hidden, node["projection_size"]
    order = np.concatenate([np.arange(hidden) + gate * hidden for gate in gates]).astype(np.int64)
    count, place = node["num_layers"] * directions, 0
    biases = node.Reshape(node.Slice(flat, [-2 * count * rows], [END]), [count, 2, rows])
    biases = node.Gather(biases, order, axis=2)

    def next_matrix(height: int, width: int) -> str:
        nonlocal place
        start, place = place, place + height * width
        return node.Reshape(node.Slice(flat, [start], [place]), [1, height, width])

    for number in range(count):
        inputs = width if number < directions else directions * (projected or hidden)
        yield _Weights(
            node.Gather(next_matrix(rows, inputs), order, axis=1),
            node.Gather(next_matrix(rows, projected or hidden), order, axis=1),
            next_matrix(projected, hidden) if projected else None,
            node.Reshape(node.Gather(biases, number), [1, -1]),
        )


def _one_direction(
    node: Node, x: str, weights: _Weights, direction: str, states: list[str]
) -> list[str]:
    """The output at every step, and then the last states."""
    operator, _, options = _KINDS[node["mode"]]
    output, *last = node.several(
        1 + len(states),
        operator,
        *(x, weights.input, weights.recurrent, weights.bias, "", *states),
        direction=direction,
        hidden_size=node["state_size"],
        **options,
    )
    return [node.Squeeze(output, [1]), *last]


def _with_projection(
    node: Node, x: str, weights: _Weights, direction: str, states: list[str]
) -> list[str]:
    """ONNX's LSTM has no projection, so fold it into the recurrent weights, and apply it after.

    The first state is projected already. It enters as further features of the first step's input.
    """
    later_steps = node.Sub(node.size(x, 0), 1)
    before, after = (0, later_steps) if direction == "forward" else (later_steps, 0)
    x = node.Concat(x, node.Pad(states[0], node.join(before, 0, 0, after, 0, 0)), axis=2)
    folded = weights._replace(
        input=node.Concat(weights.input, weights.recurrent, axis=2),
        recurrent=node.MatMul(weights.recurrent, weights.projection),
    )
    output, hidden, cell = _one_direction(node, x, folded, direction, ["", states[1]])
    projection = node.Transpose(node.Squeeze(weights.projection, [0]))
    return [node.MatMul(output, projection), node.MatMul(hidden, projection), cell]
