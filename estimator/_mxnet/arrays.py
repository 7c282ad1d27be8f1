"""Makes an NDArray of a numpy array without waiting for the engine."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from . import IS_MXNET_2, NDArray, mx

TYPE_FLAGS = {
    np.dtype(name): flag
    for flag, name in enumerate(
        ("float32", "float64", "float16", "uint8", "int32", "int8", "int64")
    )
}


def from_numpy(array: np.ndarray, context: Any, flag: int | None = None) -> Any:
    """`mx.nd.array` for a contiguous array. That waits for all the engine's queue, unasked.

    `flag` is for a type that numpy lacks, of which `array` holds the bits.
    """
    library, handle, address = mx.base._LIB, ctypes.c_void_p(), ctypes.c_void_p()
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
