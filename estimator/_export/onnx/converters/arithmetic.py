"""Operators that work on each element: with a number, with another array, or alone."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..node import Node, Tensor
from .table import converts

Binary = Callable[[Node, str, str], str]


def _remainder(node: Node, x: str, y: str) -> str:
    """As in Python it has the divisor's sign, and it is 0 where the divisor is."""
    is_zero = node.Equal(y, 0.0)
    rest = node.Mod(x, node.Where(is_zero, 1.0, y), fmod=1)
    has_other_sign = node.Less(node.Mul(node.Sign(rest), node.Sign(y)), 0.0)
    return node.Where(is_zero, 0.0, node.Where(has_other_sign, node.Add(rest, y), rest))


def _of_truth(operator: str) -> Binary:
    return lambda node, x, y: getattr(node, operator)(node.cast(x, bool), node.cast(y, bool))


def _onnx(operator: str) -> Binary:
    return lambda node, x, y: getattr(node, operator)(x, y)


_CALCULATIONS: dict[str, Binary] = {
    "plus": _onnx("Add"),
    "minus": _onnx("Sub"),
    "mul": _onnx("Mul"),
    "div": _onnx("Div"),
    "power": _onnx("Pow"),
    "maximum": _onnx("Max"),
    "minimum": _onnx("Min"),
    "mod": _remainder,
    "hypot": lambda node, x, y: node.Sqrt(node.Add(node.Mul(x, x), node.Mul(y, y))),
}
_TESTS: dict[str, Binary] = {
    "equal": _onnx("Equal"),
    "not_equal": lambda node, x, y: node.Not(node.Equal(x, y)),
    "greater": _onnx("Greater"),
    "greater_equal": _onnx("GreaterOrEqual"),
    "lesser": _onnx("Less"),
    "lesser_equal": _onnx("LessOrEqual"),
    "logical_and": _of_truth("And"),
    "logical_or": _of_truth("Or"),
    "logical_xor": _of_truth("Xor"),
}
_REVERSED = ("rminus", "rdiv", "rpower", "rmod")


def _combined(node: Node, name: str, x: str, y: str) -> str:
    if name in _TESTS:
        return node.cast(_TESTS[name](node, x, y), node.outputs[0].dtype)
    return _CALCULATIONS[name](node, x, y)


@converts(*(f"_{name}_scalar" for name in (*_CALCULATIONS, *_TESTS, *_REVERSED)))
def with_number(node: Node, data: Tensor) -> str:
    name = node.operator.removeprefix("_").removesuffix("_scalar")
    if name in _TESTS and data.dtype.kind != "f" and not node["is_int"]:
        node.dtype = np.dtype(np.float64)  # MXNet does not round the number that it compares with
    x, number = node.cast(data, node.dtype), node.constant(node["scalar"])
    return (
        _combined(node, name[1:], number, x)
        if name in _REVERSED
        else _combined(node, name, x, number)
    )


@converts("broadcast_maximum", "_mod", "_hypot", "broadcast_hypot", *(f"_{x}" for x in _TESTS))
def with_array(node: Node, x: Tensor, y: Tensor) -> str:
    return _combined(node, node.operator.removeprefix("broadcast").removeprefix("_"), x, y)


def _cube_root(node: Node, x: str) -> str:
    return node.Mul(node.Sign(x), node.Pow(node.Abs(x), 1 / 3))


def _rounded(node: Node, x: str) -> str:
    """Halves go away from zero, where ONNX's Round takes them to the even number."""
    size = node.Abs(x)
    whole = node.Floor(size)
    goes_up = node.cast(node.GreaterOrEqual(node.Sub(size, whole), 0.5), node.dtype)
    return node.Mul(node.Sign(x), node.Add(whole, goes_up))


def _truncated(node: Node, x: str) -> str:
    return node.Mul(node.Sign(x), node.Floor(node.Abs(x)))


def _log1p(node: Node, x: str) -> str:
    """Kahan's form, which keeps the digits of a small x."""
    total = node.Add(x, 1.0)
    correction = node.Where(node.Less(x, 1.0), node.Div(x, node.Sub(total, 1.0)), 1.0)
    return node.Where(node.Equal(total, 1.0), x, node.Mul(node.Log(total), correction))


_FUNCTIONS: dict[str, Callable[[Node, str], str]] = {
    "erf": lambda node, x: node.Erf(x),
    "sign": lambda node, x: node.Sign(x),
    "softsign": lambda node, x: node.Softsign(x),
    "sinh": lambda node, x: node.Sinh(x),
    "cosh": lambda node, x: node.Cosh(x),
    "arcsinh": lambda node, x: node.Asinh(x),
    "arccosh": lambda node, x: node.Acosh(x),
    "arctanh": lambda node, x: node.Atanh(x),
    "square": lambda node, x: node.Mul(x, x),
    "rsqrt": lambda node, x: node.Reciprocal(node.Sqrt(x)),
    "cbrt": _cube_root,
    "log1p": _log1p,
    "expm1": lambda node, x: node.Mul(node.Tanh(node.Mul(x, 0.5)), node.Add(node.Exp(x), 1.0)),
    "log2": lambda node, x: node.Div(node.Log(x), math.log(2)),
    "log10": lambda node, x: node.Div(node.Log(x), math.log(10)),
    "round": _rounded,
    "rint": lambda node, x: node.Ceil(node.Sub(x, 0.5)),  # MXNet takes halves down
    "fix": _truncated,
    "trunc": _truncated,
}


@converts(*_FUNCTIONS)
def function(node: Node, x: Tensor) -> str:
    return node.result(_FUNCTIONS[node.operator](node, *node.widen(x)))


@converts("clip")
def clip(node: Node, x: Tensor) -> str:
    return node.Clip(x, node["a_min"], node["a_max"])


@converts("_contrib_div_sqrt_dim")
def divide_by_root_of_width(node: Node, x: Tensor) -> str:
    return node.Div(x, node.Sqrt(node.cast(node.size(x, -1), x.dtype)))
