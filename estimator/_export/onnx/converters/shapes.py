"""Operators that reshape, reorder, slice or broadcast."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..node import END, Node, Tensor
from .table import converts


@converts("Reshape")
def reshape(node: Node, x: Tensor) -> str:
    codes = node["shape"]
    if not codes:  # the oldest form, in which 0 is the size to infer
        codes = [size or -1 for size in node["target_shape"]]
        return node.Reshape(x, [0, *codes[1:]] if node["keep_highest"] else codes)
    if min(codes) >= -1 and not node["reverse"]:
        return node.Reshape(x, codes)
    step = -1 if node["reverse"] else 1
    sizes = list(_decoded(node, x, codes[::step], range(x.rank)[::step]))
    return node.Reshape(x, node.join(*sizes[::step]))


def _decoded(node: Node, x: str, written: Sequence[int], order: range) -> Iterator[int | str]:
    """The sizes that MXNet's codes stand for. Each code uses up one or more of the input's axes."""
    codes, axes = iter(written), iter(order)
    for code in codes:
        if code == 0:
            yield node.size(x, next(axes))
        elif code == -2:
            yield from (node.size(x, axis) for axis in axes)
        elif code == -3:
            yield node.Mul(node.size(x, next(axes)), node.size(x, next(axes)))
        elif code == -4:
            whole, first, second = node.size(x, next(axes)), next(codes), next(codes)
            yield node.Div(whole, second) if first == -1 else first
            yield node.Div(whole, first) if second == -1 else second
        else:
            next(axes, None)
            yield code


@converts("transpose")
def transpose(node: Node, x: Tensor) -> str:
    return node.Transpose(x, perm=node["axes"] or None)


@converts("SwapAxis")
def swap_axes(node: Node, x: Tensor) -> str:
    order, first, second = list(range(x.rank)), node["dim1"], node["dim2"]
    order[first], order[second] = order[second], order[first]
    return node.Transpose(x, perm=order)


@converts("slice")
def sliced(node: Node, x: Tensor) -> str:
    steps = [step or 1 for step in node["step"] or [1] * len(node["begin"])]
    starts = [
        (0 if step > 0 else -1) if at is None else at for at, step in zip(node["begin"], steps)
    ]
    ends = [
        (END if step > 0 else -END) if at is None else at for at, step in zip(node["end"], steps)
    ]
    return node.Slice(x, starts, ends, list(range(len(starts))), steps)


@converts("slice_like")
def sliced_like(node: Node, x: Tensor, like: Tensor) -> str:
    axes = node["axes"] or range(x.rank)
    ends = node.Gather(node.Shape(like), [axis % x.rank for axis in axes])
    return node.Slice(x, [0] * len(axes), ends, list(axes))


@converts("reverse")
def reverse(node: Node, x: Tensor) -> str:
    count = len(node["axis"])
    return node.Slice(x, [-1] * count, [-END] * count, node["axis"], [-1] * count)


@converts("_split_v2")
def split(node: Node, x: Tensor) -> list[str]:
    axis, starts = node["axis"], node["indices"]
    if node["sections"]:
        parts = node.several(node["sections"], "Split", x, axis=axis)
    else:
        parts = [node.Slice(x, [a], [b], [axis]) for a, b in zip(starts, [*starts[1:], END])]
    return [node.Squeeze(part, [axis]) for part in parts] if node["squeeze_axis"] else parts


@converts("broadcast_to")
def broadcast_to(node: Node, x: Tensor) -> str:
    return node.Expand(x, [max(size, 1) for size in node["shape"]])


@converts("broadcast_axis")
def broadcast_axis(node: Node, x: Tensor) -> str:
    shape = np.ones(x.rank, np.int64)
    shape[list(node["axis"])] = node["size"]
    return node.Expand(x, shape)


@converts("repeat")
def repeat(node: Node, x: Tensor) -> str:
    values, axis = (node.Reshape(x, [-1]), 0) if node["axis"] is None else (x, node["axis"])
    places = node.positions(node.Mul(node.size(values, axis), node["repeats"]))
    return node.Gather(values, node.Div(places, node["repeats"]), axis=axis)
