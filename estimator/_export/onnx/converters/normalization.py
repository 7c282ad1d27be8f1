"""Layers that normalise. Those of float16 compute in float32."""

from __future__ import annotations

from collections.abc import Sequence

from ..node import Node, Tensor
from .table import converts


@converts("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
def batch_norm(node: Node, data: Tensor, *vectors: Tensor) -> str:
    x, gamma, beta, mean, variance = node.widen(data, *vectors)
    if node["fix_gamma"]:
        gamma = node.Expand(1.0, vectors[0].shape)
    has_axis = node.operator in ("BatchNorm", "_contrib_BatchNormWithReLU")
    axis = node["axis"] % data.rank if has_axis else 1
    if axis == 1:
        y = node.BatchNormalization(x, gamma, beta, mean, variance, epsilon=node["eps"])
    else:
        scale = node.Div(gamma, node.Sqrt(node.Add(variance, node["eps"])))
        centered = node.Sub(x, node.along(mean, axis, data.rank))
        y = _scaled(node, centered, scale, beta, axis, data.rank)
    return node.result(node.Relu(y) if node.operator.endswith("ReLU") else y)


@converts("LayerNorm")
def layer_norm(node: Node, data: Tensor, *vectors: Tensor) -> str:
    x, gamma, beta = node.widen(data, *vectors)
    standard = _standardized(node, x, [node["axis"]])
    return node.result(_scaled(node, standard, gamma, beta, node["axis"], data.rank))


@converts("GroupNorm")
def group_norm(node: Node, data: Tensor, *vectors: Tensor) -> str:
    """MXNet 1.9 has one scale and one shift for each group, not for each channel."""
    x, gamma, beta = node.widen(data, *vectors)
    groups = _standardized(node, node.Reshape(x, [0, node["num_groups"], -1]), [2])
    return node.result(node.Reshape(_scaled(node, groups, gamma, beta, 1, 3), node.Shape(x)))


def _standardized(node: Node, x: str, axes: Sequence[int]) -> str:
    centered = node.Sub(x, node.ReduceMean(x, axes=axes))
    variance = node.ReduceMean(node.Pow(centered, 2.0), axes=axes)
    return node.Div(centered, node.Sqrt(node.Add(variance, node["eps"])))


def _scaled(node: Node, x: str, scale: str, shift: str, axis: int, rank: int) -> str:
    if axis % rank != rank - 1:
        scale, shift = node.along(scale, axis, rank), node.along(shift, axis, rank)
    return node.Add(node.Mul(x, scale), shift)


@converts("L2Normalization")
def l2_normalization(node: Node, data: Tensor) -> str:
    (x,) = node.widen(data)
    axes = {"instance": range(1, data.rank), "channel": [1], "spatial": range(2, data.rank)}
    squares = node.ReduceSumSquare(x, axes=list(axes[node["mode"]]))
    return node.result(node.Div(x, node.Sqrt(node.Add(squares, node["eps"]))))


@converts("LRN")
def local_response_norm(node: Node, x: Tensor) -> str:
    return node.LRN(
        x, alpha=node["alpha"], beta=node["beta"], bias=node["knorm"], size=node["nsize"]
    )
