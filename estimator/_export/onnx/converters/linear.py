"""Dense layers, convolutions and products of matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..node import END, Node, Tensor
from .table import converts


@converts("FullyConnected")
def dense(node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> str:
    if node["flatten"]:
        return node.Gemm(x if x.rank == 2 else node.Flatten(x), weight, *bias, transB=1)
    product = node.MatMul(x, node.Transpose(weight))
    return node.Add(product, *bias) if bias else product


def channels_first(node: Node, x: Tensor, compute: Callable[..., str], *weights: Tensor) -> str:
    """Compute in ONNX's layout, whichever the node has. Its weights have the same layout."""
    if not (node["layout"] or "").endswith("C"):
        return compute(x, *weights)
    order = [0, x.rank - 1, *range(1, x.rank - 1)]
    result = compute(*(node.Transpose(each, perm=order) for each in (x, *weights)))
    return node.Transpose(result, perm=[0, *range(2, x.rank), 1])


@converts("Convolution", "Convolution_v1")
def convolution(node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> str:
    return channels_first(node, x, lambda *both: node.Conv(*both, *bias, **_window(node)), weight)


@converts("Deconvolution")
def transposed_convolution(node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> str:
    if any(node["target_shape"] or ()):
        raise NotImplementedError("target_shape. Give pad and adj instead")
    window = {**_window(node), "output_padding": node["adj"] or None}
    return channels_first(node, x, lambda *both: node.ConvTranspose(*both, *bias, **window), weight)


def _window(node: Node) -> dict[str, Any]:
    return {
        "kernel_shape": node["kernel"],
        "strides": node["stride"] or None,
        "dilations": node["dilate"] or None,
        "pads": (node["pad"] or ()) * 2 or None,
        "group": node["num_group"],
    }


@converts("batch_dot", "_linalg_gemm2")
def stacked_product(node: Node, a: Tensor, b: Tensor) -> str:
    order = [*range(a.rank - 2), a.rank - 1, a.rank - 2]
    product = node.MatMul(
        node.Transpose(a, perm=order) if node["transpose_a"] else a,
        node.Transpose(b, perm=order) if node["transpose_b"] else b,
    )
    if node.operator == "batch_dot":
        return product
    if node["axis"] % a.rank != a.rank - 2:
        raise NotImplementedError("its matrices must lie along the last two axes")
    return product if node["alpha"] == 1 else node.Mul(product, node["alpha"])


@converts("dot")
def dot(node: Node, a: Tensor, b: Tensor) -> str:
    """It sums over a's last axis and b's first, or over the other ends if they are transposed."""
    left = node.Transpose(a, perm=[*range(1, a.rank), 0]) if node["transpose_a"] else a
    right = node.Transpose(b, perm=[b.rank - 1, *range(b.rank - 1)]) if node["transpose_b"] else b
    if b.rank <= 2:
        return node.MatMul(left, right)
    shape = node.join(
        node.Slice(node.Shape(left), [0], [-1]), node.Slice(node.Shape(right), [1], [END])
    )
    return node.Reshape(node.MatMul(left, node.Flatten(right)), shape)
