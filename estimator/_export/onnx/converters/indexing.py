"""Operators that take or give indices. An index out of range reads as it does in MXNet."""

from __future__ import annotations

import numpy as np

from ..node import Node, Tensor
from .table import converts


def _in_range(node: Node, indices: Tensor, size: str, mode: str) -> str:
    if mode == "wrap":
        return node.Mod(node.cast(indices, np.int64), size)
    return node.Clip(node.cast(indices, np.int64), 0, node.Squeeze(node.Sub(size, 1), [0]))


@converts("Embedding", "_contrib_SparseEmbedding")
def embedding(node: Node, indices: Tensor, table: Tensor) -> str:
    return node.Gather(table, _in_range(node, indices, node.size(table, 0), "clip"))


@converts("one_hot")
def one_hot(node: Node, indices: Tensor) -> str:
    column = node.Unsqueeze(node.cast(indices, np.int64), [-1])
    is_hot = node.Equal(column, node.Range(0, node["depth"], 1))
    return node.Gather([node["off_value"], node["on_value"]], node.cast(is_hot, np.int64))


@converts("pick")
def pick(node: Node, x: Tensor, indices: Tensor) -> str:
    if node["axis"] is None:
        raise NotImplementedError("it needs an axis")
    axis = node["axis"] % x.rank
    places = _in_range(node, indices, node.size(x, axis), node["mode"])
    shape = node.join(*(1 if each == axis else node.size(x, each) for each in range(x.rank)))
    picked = node.GatherElements(x, node.Reshape(places, shape), axis=axis)
    return picked if node["keepdims"] else node.Squeeze(picked, [axis])


@converts("topk")
def topk(node: Node, x: Tensor) -> list[str]:
    if node["ret_typ"] == "mask":
        raise NotImplementedError("ret_typ='mask'")
    values, indices = _sorted(node, x, node["k"])
    if node["ret_typ"] == "value":
        return [values]
    indices = node.cast(indices, node.outputs[-1].dtype)
    return [values, indices] if node["ret_typ"] == "both" else [indices]


@converts("sort", "argsort")
def sort(node: Node, x: Tensor) -> str:
    values, indices = _sorted(node, x, 0)
    return values if node.operator == "sort" else node.cast(indices, node.dtype)


def _sorted(node: Node, x: str, count: int) -> list[str]:
    """The first `count` values along the axis, or all if it is 0, and their indices."""
    axis = node["axis"]
    if axis is None:
        x, axis = node.Reshape(x, [-1]), 0
    size = [count] if count > 0 else node.size(x, axis)
    return node.several(2, "TopK", x, size, axis=axis, largest=int(not node["is_ascend"]))
