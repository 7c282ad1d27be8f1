"""Operators that make an array: filled with one value, or counting."""

from __future__ import annotations

from ..node import Node, Tensor
from .table import converts


@converts("_zeros", "_ones", "_full")
def filled(node: Node) -> str:
    """A size of 0, as in a recurrent layer's first state, is inferred from the rest of the net."""
    value = node["value"] if node.operator == "_full" else float(node.operator == "_ones")
    rank = len(node.outputs[0].shape)
    written = node["shape"] or (0,) * rank
    sizes = [size if size > 0 else node.output_size(axis) for axis, size in enumerate(written)]
    return node.Expand(value, node.join(*sizes))


@converts("zeros_like", "ones_like")
def filled_like(node: Node, x: Tensor) -> str:
    return node.Expand(float(node.operator == "ones_like"), node.Shape(x))


@converts("_arange")
def arange(node: Node) -> str:
    if node["stop"] is None and node["infer_range"]:
        return _counted(node, node.output_size(0), node["start"])
    start = 0.0 if node["stop"] is None else node["start"]
    return _counted(node, node.constant(node.outputs[0].shape), start)


@converts("_contrib_arange_like")
def arange_like(node: Node, x: Tensor) -> str:
    if node["axis"] is not None:
        return _counted(node, node.size(x, node["axis"]), node["start"])
    size = node.Unsqueeze(node.Size(x), [0])
    return node.Reshape(_counted(node, size, node["start"]), node.Shape(x))


def _counted(node: Node, size: str, start: float) -> str:
    node.widen()
    steps = node.cast(node.Div(node.positions(size), node["repeat"]), node.dtype)
    return node.result(node.Add(node.Mul(steps, node["step"]), start))
