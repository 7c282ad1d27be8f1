"""Turns a nest of plain values and arrays into JSON and numpy arrays, and back. No pickle."""

from __future__ import annotations

import io
import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._compat import NDArray, mx

Arrays = dict[str, np.ndarray]


def encode(value: Any, arrays: Arrays | None) -> Any:
    """JSON for `value`. Its arrays are copied into `arrays`. A `TypeError` names what cannot be."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if isinstance(value, (NDArray, np.ndarray, np.generic)):
        return _encode_array(value, arrays)
    if isinstance(value, Mapping):
        if all(type(key) is str and key != "$" for key in value):
            return {key: encode(item, arrays) for key, item in value.items()}
        return {"$": "dict", "value": [encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, (tuple, set, deque)):
        kind = next(kind for kind in (tuple, set, deque) if isinstance(value, kind))
        encoded = {"$": kind.__name__, "value": encode(list(value), arrays)}
        return {**encoded, "maxlen": value.maxlen} if isinstance(value, deque) else encoded
    raise TypeError(f"a {type(value).__name__} is not a number, string, list, dict or array")


def _encode_array(value: Any, arrays: Arrays | None) -> Any:
    if not isinstance(value, NDArray) and value.dtype.hasobject:
        raise TypeError("an array of objects is not an array of numbers")
    if arrays is None:  # only a check
        return None
    if isinstance(value, NDArray):
        kind, array = "mx.np" if isinstance(value, mx.np.ndarray) else "mx.nd", value.asnumpy()
    else:
        kind, array = "numpy", np.array(value)
    if isinstance(value, np.generic) and array.dtype.kind in "biufU":
        return {"$": "scalar", "dtype": array.dtype.str, "value": encode(value.item(), arrays)}
    arrays[str(len(arrays))] = array
    return {"$": kind, "value": str(len(arrays) - 1)}


def decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, arrays) for key, item in value.items()}
    kind, content = value["$"], decode(value["value"], arrays)
    if kind == "scalar":
        return np.dtype(value["dtype"]).type(content)
    if kind == "deque":
        return deque(content, value["maxlen"])
    if kind == "numpy":
        return arrays[content]
    if kind in ("mx.nd", "mx.np"):
        array = arrays[content]
        create = mx.nd.array if kind == "mx.nd" else mx.np.array
        return create(array, dtype=array.dtype, ctx=mx.cpu())
    return {"float": float, "dict": dict, "tuple": tuple, "set": set}[kind](content)


def can_encode(value: Any) -> bool:
    try:
        encode(value, None)
    except (TypeError, RecursionError):
        return False
    return True


def pack(value: Any) -> bytes:
    """`value` as bytes, to send to other workers."""
    arrays: Arrays = {}
    text = json.dumps(encode(value, arrays)).encode()
    buffer = io.BytesIO()
    if arrays:
        np.savez(buffer, **arrays)
    return text + b"\n" + buffer.getvalue()


def unpack(data: bytes) -> Any:
    text, _, archive = data.partition(b"\n")
    return decode(json.loads(text), np.load(io.BytesIO(archive)) if archive else {})
