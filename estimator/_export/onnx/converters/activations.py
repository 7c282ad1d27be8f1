"""Activations, softmaxes and the heads that stand for losses."""

from __future__ import annotations

import math

import numpy as np

from ..node import Node, Tensor
from .table import converts


@converts("LeakyReLU")
def leaky_relu(node: Node, x: Tensor, slopes: Tensor | None = None) -> str:
    kind = node["act_type"]
    if slopes is not None:
        # MXNet lays a vector of slopes along the channels, and ONNX along the last axis.
        is_by_channel = slopes.rank == 1 and x.rank > 2
        return node.PRelu(x, node.along(slopes, 1, x.rank) if is_by_channel else slopes)
    if kind == "gelu":
        return node.Mul(node.Mul(x, node.Add(node.Erf(node.Div(x, math.sqrt(2))), 1.0)), 0.5)
    if kind == "selu":
        return node.Selu(x)
    if kind == "elu":
        return node.Elu(x, alpha=node["slope"])
    if kind == "rrelu":  # it draws its slopes only in training
        return node.LeakyRelu(x, alpha=(node["lower_bound"] + node["upper_bound"]) / 2)
    return node.LeakyRelu(x, alpha=node["slope"])


@converts("softmax", "log_softmax", "softmin")
def softmax(node: Node, data: Tensor, lengths: Tensor | None = None) -> str:
    (x,) = node.widen(data)
    axis = node["axis"]
    if node["temperature"] is not None:
        x = node.Div(x, node["temperature"])
    if node.operator == "softmin":
        x = node.Neg(x)
    normalized = node.LogSoftmax if node.operator == "log_softmax" else node.Softmax
    if lengths is None:
        return node.result(normalized(x, axis=axis))
    places = node.along(node.positions(node.size(x, axis)), axis, data.rank)
    is_valid = node.Less(places, node.Unsqueeze(node.cast(lengths, np.int64), [axis]))
    masked = node.Where(is_valid, x, np.finfo(node.dtype).min)
    return node.result(node.Where(is_valid, normalized(masked, axis=axis), 0.0))


@converts("SoftmaxActivation")
def softmax_activation(node: Node, x: Tensor) -> str:
    return node.Softmax(x, axis=1 if node["mode"] == "channel" else -1)


@converts("SoftmaxOutput")
def softmax_head(node: Node, x: Tensor, label: Tensor) -> str:
    if node["multi_output"]:
        return node.Softmax(x, axis=1)
    if node["preserve_shape"] or x.rank == 2:
        return node.Softmax(x, axis=-1)
    return node.Reshape(node.Softmax(node.Flatten(x), axis=1), node.Shape(x))


@converts("LinearRegressionOutput", "MAERegressionOutput", "make_loss", "IdentityAttachKLSparseReg")
def unchanged(node: Node, x: Tensor, *for_training: Tensor) -> str:
    return x
