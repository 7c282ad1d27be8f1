"""Sums, means, extremes and norms over axes."""

from __future__ import annotations

from ..node import Node, Tensor
from .table import converts

_OPERATORS = {"mean": "ReduceMean", "min": "ReduceMin", "max": "ReduceMax", "prod": "ReduceProd"}


@converts("sum", *_OPERATORS)
def reduction(node: Node, data: Tensor) -> str:
    axes = node["axis"] or None  # as they are written, since a squeeze can change the rank
    if node["exclude"] and axes:
        axes = sorted(set(range(data.rank)) - {axis % data.rank for axis in axes})
        if not axes:
            return data
    (x,), keepdims = node.widen(data), int(node["keepdims"])
    if node.operator == "sum":
        inputs = (x, axes) if axes else (x,)
        return node.result(node.ReduceSum(*inputs, keepdims=keepdims))
    return node.result(getattr(node, _OPERATORS[node.operator])(x, axes=axes, keepdims=keepdims))


@converts("norm")
def norm(node: Node, data: Tensor) -> str:
    reduce = node.ReduceL1 if node["ord"] == 1 else node.ReduceL2
    (x,) = node.widen(data)
    return node.result(reduce(x, axes=node["axis"] or None, keepdims=int(node["keepdims"])))


@converts("_np_cumsum")
def cumulative_sum(node: Node, data: Tensor) -> str:
    (x,), axis = node.widen(data), node["axis"]
    return node.result(node.CumSum(node.Reshape(x, [-1]) if axis is None else x, axis or 0))
