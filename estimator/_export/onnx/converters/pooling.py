"""Pooling over windows, over whole images, and to a given size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..node import END, Node, Tensor
from .linear import channels_first
from .table import converts


@converts("Pooling")
def pooling(node: Node, x: Tensor) -> str:
    pool = partial(_global if node["global_pool"] else _windowed, node, x.rank - 2)
    if node["pool_type"] == "lp" and node["p_value"] != 1:
        pool = partial(_root_of_powers, node, pool)
    return channels_first(node, x, pool)


def _root_of_powers(node: Node, add_up: partial[str], x: str) -> str:
    """MXNet takes no absolute values, so with p_value=3 the result can be negative."""
    total = add_up(node.Pow(x, float(node["p_value"])))
    return node.Mul(node.Sign(total), node.Pow(node.Abs(total), 1 / node["p_value"]))


def _global(node: Node, rank: int, x: str) -> str:
    if node["pool_type"] == "max":
        return node.GlobalMaxPool(x)
    if node["pool_type"] == "avg":
        return node.GlobalAveragePool(x)
    return node.ReduceSum(x, list(range(2, rank + 2)))


def _windowed(node: Node, rank: int, x: str) -> str:
    """ONNX's ceil_mode drops some windows that MXNet keeps, so pad the end and round down."""
    if node["pooling_convention"] == "same":
        raise NotImplementedError("pooling_convention='same'")
    kernel, strides, pads = node["kernel"], node["stride"] or [1] * rank, node["pad"] or [0] * rank
    extra = [stride - 1 if node["pooling_convention"] == "full" else 0 for stride in strides]
    ends = [pad + more for pad, more in zip(pads, extra)]
    window = {"kernel_shape": kernel, "strides": strides}
    # ONNX Runtime refuses a window that can lie wholly in the padding.
    fits = all(end < size for end, size in zip(ends, kernel))

    def averaged(values: str, before: Sequence[int], after: Sequence[int]) -> str:
        return node.AveragePool(node.Pad(values, [0, 0, *before, 0, 0, *after]), **window)

    if node["pool_type"] == "max":
        if fits:
            return node.MaxPool(x, pads=[*pads, *ends], **window)
        lowest = np.finfo(node.dtype).min
        return node.MaxPool(node.Pad(x, [0, 0, *pads, 0, 0, *ends], lowest), **window)
    if node["pool_type"] != "avg":
        return node.Mul(averaged(x, pads, ends), float(math.prod(kernel)))
    counts_pad = node["count_include_pad"] is not False
    if fits and not (counts_pad and any(extra)):
        return node.AveragePool(x, pads=[*pads, *ends], count_include_pad=int(counts_pad), **window)
    # The padding may count towards a window's size, and what lies past it never does.
    ones = node.Expand(1.0, node.join(1, 1, node.Slice(node.Shape(x), [2], [END])))
    counted = node.Pad(ones, [0, 0, *pads] * 2, float(counts_pad))
    return node.Div(averaged(x, pads, ends), averaged(counted, [0] * rank, extra))


@converts("_contrib_AdaptiveAvgPooling2D")
def adaptive_average(node: Node, data: Tensor) -> str:
    height, width = node.outputs[0].shape[2:]
    if height == width == 1:
        return node.GlobalAveragePool(data)
    (x,) = node.widen(data)
    rows = _shares(node, node.size(x, 2), height)
    columns = node.Transpose(_shares(node, node.size(x, 3), width))
    return node.result(node.MatMul(rows, node.MatMul(x, columns)))


def _shares(node: Node, size: str, count: int) -> str:
    """A matrix with a row for each of `count` bins, which averages the places that it touches."""
    bins, places = np.arange(count, dtype=np.int64)[:, None], node.positions(size)
    starts_before = node.Less(node.Mul(bins, size), node.Mul(node.Add(places, 1), count))
    ends_after = node.Greater(node.Mul(bins + 1, size), node.Mul(places, count))
    touches = node.cast(node.And(starts_before, ends_after), node.dtype)
    return node.Div(touches, node.ReduceSum(touches, [1]))
