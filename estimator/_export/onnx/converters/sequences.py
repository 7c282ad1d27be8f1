"""Operators on sequences that have lengths of their own."""

from __future__ import annotations

import numpy as np

from ..node import END, Node, Tensor
from .table import converts


@converts("SequenceLast")
def last(node: Node, x: Tensor, lengths: Tensor | None = None) -> str:
    if lengths is None:
        return node.Gather(x, -1, axis=node["axis"])
    by_sample = x if node["axis"] == 1 else node.Transpose(x, perm=[1, 0, *range(2, x.rank)])
    places = node.Reshape(node.Sub(node.cast(lengths, np.int64), 1), [-1, 1])
    return node.GatherND(by_sample, places, batch_dims=1)


@converts("SequenceMask")
def masked(node: Node, x: Tensor, lengths: Tensor | None = None) -> str:
    if lengths is None:
        return x
    axis = node["axis"]
    steps = node.along(node.positions(node.size(x, axis)), axis, x.rank)
    is_valid = node.Less(steps, node.along(node.cast(lengths, np.int64), 1 - axis, x.rank))
    return node.Where(is_valid, x, node["value"])


@converts("SequenceReverse")
def reversed_sequences(node: Node, x: Tensor, lengths: Tensor | None = None) -> str:
    if lengths is None:
        return node.Slice(x, [-1], [-END], [0], [-1])
    return node.ReverseSequence(x, node.cast(lengths, np.int64), batch_axis=1, time_axis=0)
