"""Makes an NDArray of a numpy array without waiting for the engine."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ._compat import IS_MXNET_2, NDArray, mx

TYPE_FLAGS = {
    np.dtype(name): flag
    for flag, name in enumerate(
        ("float32", "float64", "float16", "uint8", "int32", "int8", "int64")
    )
}


def from_numpy(array: np.ndarray, context: Any) -> Any:
    """`mx.nd.array` for a contiguous array. That waits for all the engine's queue, unasked."""
    if IS_MXNET_2:  # it has no MXNDArrayCreateEx
        return mx.nd.array(array, context, array.dtype)
    library, handle, address = mx.base._LIB, ctypes.c_void_p(), ctypes.c_void_p()
    shape, flag = (ctypes.c_uint32 * array.ndim)(*array.shape), TYPE_FLAGS[array.dtype]
    on_gpu = context.device_type == "gpu"
    host = mx.cpu() if on_gpu else context
    device = host.device_typeid, host.device_id
    status = library.MXNDArrayCreateEx(shape, array.ndim, *device, 0, flag, ctypes.byref(handle))
    mx.base.check_call(status)
    result = NDArray(handle)
    mx.base.check_call(library.MXNDArrayGetData(handle, ctypes.byref(address)))
    ctypes.memmove(address, array.ctypes.data, array.nbytes)  # no operator knows of it yet
    return result.as_in_context(context) if on_gpu else result
