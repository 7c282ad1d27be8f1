"""Operators that resize, pad or prepare images."""

from __future__ import annotations

import math

import numpy as np

from ..node import Node, Tensor
from .table import converts


@converts("_contrib_BilinearResize2D")
def bilinear_resize(node: Node, x: Tensor, like: Tensor | None = None) -> str:
    sizes = _new_sizes(node, _image_size(node, x)) if like is None else _image_size(node, like)
    grid = "align_corners" if node["align_corners"] else "pytorch_half_pixel"
    return _resized(node, x, sizes, mode="linear", coordinate_transformation_mode=grid)


def _new_sizes(node: Node, sizes: str) -> str:
    mode, odd = node["mode"], node.Mod(sizes, 2)
    if mode.startswith("to_"):
        step = odd if "even" in mode else node.Sub(1, odd)
        return node.Add(sizes, step) if mode.endswith("up") else node.Sub(sizes, step)
    if node["scale_height"] is None:
        return node.constant([node["height"], node["width"]])
    scales = np.array([node["scale_height"], node["scale_width"]], np.float32)

    def scaled(value: str) -> str:
        return node.cast(node.Mul(node.cast(value, np.float32), scales), np.int64)

    return node.Add(scaled(node.Sub(sizes, odd)), odd) if mode == "odd_scale" else scaled(sizes)


@converts("UpSampling")
def upsampling(node: Node, x: Tensor, *others: Tensor) -> str:
    scale = node["scale"]
    if node["sample_type"] == "bilinear":  # a transposed convolution, whose kernel is a weight
        pads = [math.ceil((scale - 1) / 2)] * 4
        return node.ConvTranspose(x, *others, strides=[scale] * 2, pads=pads, group=x.shape[1])
    sizes = node.Mul(_image_size(node, x), scale)
    parts = [_resized(node, each, sizes, mode="nearest") for each in (x, *others)]
    return node.Sum(*parts) if node["multi_input_mode"] == "sum" else node.Concat(*parts, axis=1)


def _image_size(node: Node, x: str) -> str:
    return node.Slice(node.Shape(x), [2], [4])


def _resized(node: Node, x: str, sizes: str, **method: str) -> str:
    return node.Resize(x, "", "", node.join(node.Slice(node.Shape(x), [0], [2]), sizes), **method)


@converts("Pad")
def pad(node: Node, x: Tensor) -> str:
    widths = node["pad_width"]
    return node.Pad(x, widths[::2] + widths[1::2], node["constant_value"], mode=node["mode"])


@converts("_image_to_tensor")
def to_tensor(node: Node, x: Tensor) -> str:
    order = [*range(x.rank - 3), x.rank - 1, x.rank - 3, x.rank - 2]
    return node.Div(node.Transpose(node.cast(x, node.dtype), perm=order), 255.0)


@converts("_image_normalize")
def normalize(node: Node, x: Tensor) -> str:
    mean, deviation = (np.array(node[name], node.dtype)[:, None, None] for name in ("mean", "std"))
    return node.Div(node.Sub(x, mean), deviation)
