"""Arrays, and nests of them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import IS_MXNET_2, LIBRARY, Array, Context, NDArray, mx

TYPE_FLAGS = {
    np.dtype(name): flag
    for flag, name in enumerate(
        ("float32", "float64", "float16", "uint8", "int32", "int8", "int64")
    )
}
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # MXNet's stand-in for a type that numpy lacks


def from_numpy(array: np.ndarray, context: Context, flag: int | None = None) -> Any:
    """`mx.nd.array` for a contiguous array. That waits for all the engine's queue, unasked.

    `flag` is for a type that numpy lacks, of which `array` holds the bits.
    """
    library, handle, address = LIBRARY, ctypes.c_void_p(), ctypes.c_void_p()
    shape = (ctypes.c_uint32 * array.ndim)(*array.shape)
    flag = TYPE_FLAGS[array.dtype] if flag is None else flag
    on_gpu = context.device_type == "gpu"
    host = mx.cpu() if on_gpu else context
    device = host.device_typeid, host.device_id
    create = library.MXNDArrayCreate if IS_MXNET_2 else library.MXNDArrayCreateEx
    mx.base.check_call(create(shape, array.ndim, *device, 0, flag, ctypes.byref(handle)))
    result = NDArray(handle)
    mx.base.check_call(library.MXNDArrayGetData(handle, ctypes.byref(address)))
    ctypes.memmove(address, array.ctypes.data, array.nbytes)  # no operator knows of it yet
    return result.as_in_context(context) if on_gpu else result


class Fields(tuple):
    """Several fields of one shard. `keys` are their positions or keys in the batch."""

    keys: Sequence[Any] = ()


def arrays_in(value: Any) -> Iterator[Any]:
    """The arrays in a nest of lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from arrays_in(item)
    elif hasattr(value, "shape"):
        yield value


def map_arrays(function: Any, *nests: Any) -> Any:
    """Apply `function` to the corresponding leaves of nests that have one structure."""
    first = nests[0]
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, (list, tuple)):
        parts = [map_arrays(function, *items) for items in zip(*nests)]
        return parts if isinstance(first, list) else tuple(parts)
    return function(*nests)


def length_along(array: Array, batch_axis: int) -> int:
    shape = array.shape
    return shape[batch_axis if -len(shape) <= batch_axis < len(shape) else 0] if shape else 1


def sliced(array: Array, axis: int, begin: int, end: int) -> Any:
    if axis == 0:
        return array[begin:end]
    if not isinstance(array, NDArray) or isinstance(array, mx.np.ndarray):
        return array[(slice(None),) * axis + (slice(begin, end),)]
    return array.slice_axis(axis=axis, begin=begin, end=end)


def zero(array: Array) -> None:
    array = array.as_nd_ndarray()
    mx.nd.zeros_like(array, out=array)


def as_type(values: np.ndarray, dtype: Any) -> np.ndarray:
    """`astype`, which would take the bits of a bfloat16 for an integer."""
    if values.dtype == dtype:
        return values
    if values.dtype == BFLOAT16:  # the upper half of a float32
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if np.dtype(dtype) != BFLOAT16:
        return values.astype(dtype, copy=False)
    bits = values.astype(np.float32).view(np.uint32)
    nearest = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return nearest.astype(np.uint16).view(BFLOAT16)


def dense(array: Array) -> Any:
    return array if array.stype == "default" else array.tostype("default")


def with_all_rows(array: Array) -> Any:
    """A dense array as a row-sparse one. `tostype` would leave out the rows of zeros."""
    rows = from_numpy(np.arange(array.shape[0], dtype=np.int64), array.context)
    return mx.nd.sparse.row_sparse_array((array, rows), array.shape, array.context, array.dtype)


def plain(value: Any) -> Any:
    """A Python number, or nested lists of them for an array."""
    if hasattr(value, "asnumpy"):
        value = value.asnumpy()
    if isinstance(value, np.ndarray) and value.shape == (1,):
        value = value[0]
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def assign(target: Any, value: Any) -> None:
    """Copy across types and devices. A copy between devices cannot cast, so that comes first."""
    with mx.autograd.pause():
        value = value.as_nd_ndarray()
        value = value if value.dtype == target.dtype else value.astype(target.dtype)
        value.copyto(target.as_nd_ndarray())
