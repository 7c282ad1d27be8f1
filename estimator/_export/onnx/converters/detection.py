"""A detector's non-maximum suppression."""

from __future__ import annotations

import numpy as np

from ..node import END, Node, Tensor
from .table import converts


@converts("_contrib_box_nms")
def box_nms(node: Node, data: Tensor) -> str:
    """The rows that are kept, by falling score, and then rows of -1."""
    if node["topk"] == 0:
        return data
    node.dtype = np.dtype(np.float32)  # the one type that ONNX's operator takes
    count = node.size(data, -2)
    rows = node.Reshape(node.cast(data, node.dtype), node.join(-1, count, data.shape[-1]))
    limit = count if node["topk"] < 0 else node.Min(count, [node["topk"]])
    scores = node.Where(_is_valid(node, rows), _column(node, rows, node["score_index"]), -np.inf)
    candidates = _best(node, rows, scores, limit)
    # Ranks stand for the scores from here on, so that equal scores keep their order.
    ranks = node.cast(node.Sub(limit, node.positions(limit)), node.dtype)
    ranks = node.Where(_is_valid(node, candidates), ranks, 0.0)
    ranks = node.Mul(ranks, _survivors(node, candidates, ranks, limit))
    is_kept = node.Unsqueeze(node.Greater(ranks, 0.0), [2])
    kept = _best(node, node.Where(is_kept, candidates, -1.0), ranks, limit)
    padded = node.Pad(kept, node.join(0, 0, 0, 0, node.Sub(count, limit), 0), -1.0)
    return node.result(node.Reshape(_in_output_format(node, padded), node.Shape(data)))


def _column(node: Node, rows: str, index: int) -> str:
    return node.Gather(rows, index, axis=2)


def _columns(node: Node, rows: str, start: int, end: int) -> str:
    return node.Slice(rows, [start], [end], [2])


def _is_valid(node: Node, rows: str) -> str:
    is_valid = node.Greater(_column(node, rows, node["score_index"]), node["valid_thresh"])
    if node["id_index"] < 0:
        return is_valid
    is_background = node.Equal(_column(node, rows, node["id_index"]), float(node["background_id"]))
    return node.And(is_valid, node.Not(is_background))


def _best(node: Node, rows: str, scores: str, count: str) -> str:
    order = node.several(2, "TopK", scores, count, axis=1)[1]
    return node.GatherND(rows, node.Unsqueeze(order, [2]), batch_dims=1)


def _survivors(node: Node, rows: str, ranks: str, limit: str) -> str:
    """1 for each row that no better one suppresses, and 0 for the others."""
    start = node["coord_start"]
    low, high = _columns(node, rows, start, start + 2), _columns(node, rows, start + 2, start + 4)
    if node["in_format"] == "center":
        low, high = _corners(node, low, high)
    # A box whose corners are the wrong way round overlaps nothing. ONNX would turn it over.
    boxes = node.Concat(low, node.Max(low, high), axis=2)
    by_class = node.Unsqueeze(ranks, [1])
    if node["id_index"] >= 0 and not node["force_suppress"]:
        classes = node.cast(_column(node, rows, node["id_index"]), np.int64)
        present = node.along(node.Unique(node.Reshape(classes, [-1])), 1, 3)
        by_class = node.Where(node.Equal(node.Unsqueeze(classes, [1]), present), by_class, 0.0)
    threshold = [min(max(node["overlap_thresh"], 0.0), 1.0)]
    chosen = node.NonMaxSuppression(boxes, by_class, limit, threshold, [0.5])
    ones, zeros = node.Expand(1.0, node.size(chosen, 0)), node.Expand(0.0, node.Shape(ranks))
    return node.ScatterND(zeros, node.Gather(chosen, [0, 2], axis=1), ones)


def _corners(node: Node, centers: str, sizes: str) -> tuple[str, str]:
    half = node.Mul(sizes, 0.5)
    return node.Sub(centers, half), node.Add(centers, half)


def _in_output_format(node: Node, rows: str) -> str:
    if node["in_format"] == node["out_format"]:
        return rows
    start = node["coord_start"]
    first, second = (_columns(node, rows, at, at + 2) for at in (start, start + 2))
    if node["out_format"] == "corner":
        box = _corners(node, first, second)
    else:
        box = node.Mul(node.Add(first, second), 0.5), node.Sub(second, first)
    before, after = _columns(node, rows, 0, start), _columns(node, rows, start + 4, END)
    # MXNet takes any box whose first value is negative for an empty row, and leaves it as it is.
    is_left = node.Less(_columns(node, rows, start, start + 1), 0.0)
    return node.Where(is_left, rows, node.Concat(before, *box, after, axis=2))
