"""Turns whatever a metric is given into dense MXNet arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._mxnet import NDArray, mx

_READ_AS_THEY_ARE = {
    np.dtype(name) for name in ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")
}


def by_device(value: Any) -> list[Any]:
    """One array for each device. A flat list of numbers is a single array."""
    if isinstance(value, (list, tuple)) and not (value and np.isscalar(value[0])):
        return list(value)
    return [value]


def as_array(value: Any, role: str) -> Any:
    """A dense `NDArray`, or a numpy array if it is empty: MXNet reads 0 as an unknown length."""
    if isinstance(value, NDArray):
        value = value.as_nd_ndarray()
        return value if value.stype == "default" else value.tostype("default")
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        value = value.toarray()
    nested = isinstance(value, (list, tuple)) and any(isinstance(x, NDArray) for x in value)
    array = np.atleast_1d(None if nested else value)  # type: ignore[arg-type]
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"A metric's {role} must be an array of numbers, or a list of one such array for "
            "each device, but one was "
            + (
                "several arrays. Point it at one with output_names=[0] or label_names=[0]."
                if nested
                else f"a {type(value).__name__}."
            )
        )
    if array.size == 0:
        return array
    dtype = array.dtype if array.dtype in _READ_AS_THEY_ARE else np.dtype("float64")
    return mx.nd.array(array.astype(dtype, copy=False), dtype=dtype, ctx=mx.cpu())
