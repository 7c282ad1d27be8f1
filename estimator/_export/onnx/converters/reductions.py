"""Sums, means, extremes and norms over axes."""

from __future__ import annotations

from ..node import Node, Tensor
from .table import converts

_OPERATORS = {"mean": "ReduceMean", "min": "ReduceMin", "max": "ReduceMax", "prod": "ReduceProd"}


@converts("sum", *_OPERATORS)
def reduction(node: Node, data: Tensor) -> str:
    axes = _axes(node, data)
    if node["exclude"] and node["axis"]:
        axes = [axis for axis in range(data.rank) if axis not in axes]
    if not axes:
        return data
    (x,), keepdims = node.widen(data), int(node["keepdims"])
    if node.operator == "sum":
        return node.result(node.ReduceSum(x, axes, keepdims=keepdims))
    return node.result(getattr(node, _OPERATORS[node.operator])(x, axes=axes, keepdims=keepdims))


@converts("norm")
def norm(node: Node, data: Tensor) -> str:
    reduce = node.ReduceL1 if node["ord"] == 1 else node.ReduceL2
    return node.result(
        reduce(*node.widen(data), axes=_axes(node, data), keepdims=int(node["keepdims"]))
    )


def _axes(node: Node, x: Tensor) -> list[int]:
    return [axis % x.rank for axis in node["axis"] or range(x.rank)]
